"""The list of benchmark cases."""

import argparse
import runpy
from functools import partial
from pathlib import Path

from benchmarks import images, networks
from benchmarks.measure import Case, Result, measure_case
from benchmarks.networks import prepare_inference, prepare_training
from wigseg.checkpoints.model_names import INCLUDED_MODELS

PRECISIONS = ("float32", "bfloat16")
BACKBONE_SIZES = ("256²", "1024²", "1531×977", "4K", "8K")
COMMANDS = {
    "evaluate": "evaluate predictions masks",
    "predict": "predict image.jpg",
    "predict --model lite": "predict image.jpg --model lite",
}


def list_cases(image_directory: Path | None, peers: Path | None) -> list[Case]:
    """`peers` is a Python file with a list `CASES`, for code that pip cannot install."""
    wignet = partial(prepare_inference, networks.build_wignet)
    resnet = partial(prepare_inference, networks.build_resnet)
    swin = partial(prepare_inference, networks.build_swin, any_size=False)
    graph = partial(prepare_inference, networks.build_global_graph, any_size=False)
    cases = [Case("roofline", "matrix product", "256²", p, networks.prepare_roofline) for p in PRECISIONS]
    for size in BACKBONE_SIZES:
        cases += [Case("backbone", "WiGNet-Ti", size, p, wignet) for p in PRECISIONS]
        if size != "8K":  # These two would need most of the memory there.
            cases.append(Case("backbone", "Swin-T (timm)", size, "float32", swin, is_baseline=True))
            cases.append(Case("backbone", "ResNet-50 (timm)", size, "float32", resnet))
    cases += [Case("backbone", "global graph", size, "float32", graph) for size in ("256²", "512²", "768²")]
    for precision in PRECISIONS:
        cases.append(
            Case("training", "WiGNet-Ti", "256²", precision, partial(prepare_training, networks.build_wignet))
        )
        cases += [
            Case("flagship", "dense", size, precision, networks.prepare_reference_config)
            for size in ("4K", "8K")
        ]

    prepare_prediction = partial(images.prepare_prediction, image_directory)
    cases += [
        Case("shipped", "PGNet", "1024²", p, networks.prepare_pgnet, is_baseline=True, compared_size="4K")
        for p in PRECISIONS
    ]
    for model in INCLUDED_MODELS:
        rows = [*((size, "bfloat16") for size in BACKBONE_SIZES), ("4K", "float32")]
        cases += [
            Case("shipped", model, size, p, partial(prepare_prediction, model=model)) for size, p in rows
        ]
        prepare_cutout = partial(images.prepare_cutout_file, image_directory, model)
        cases += [
            Case("cut-out", model, size, p, prepare_cutout) for size in ("1024²", "4K") for p in PRECISIONS
        ]
    cases += [
        Case("shipped", "default, dense", "4K", "bfloat16", partial(prepare_prediction, dense=True)),
        Case("shipped", "cut-out from a mask", "4K", "", images.prepare_cutout),
    ]
    for size in ("256²", "4K"):
        cases += [
            Case("metrics", "PySODMetrics: MAE, S, E, F", size, "", images.prepare_pysodmetrics, True),
            Case("metrics", "MAE, S, E, F", size, "", partial(images.prepare_metrics, with_boundary=False)),
            Case(
                "metrics", "with BDE and mBA", size, "", partial(images.prepare_metrics, with_boundary=True)
            ),
        ]
    command_lines = [
        ("import torch, timm", "256²", "-c 'import torch, timm'"),
        ("--help", "256²", "-m wigseg --help"),
    ]
    command_lines += [
        (name, size, f"-m wigseg {command_line}")
        for name, command_line in COMMANDS.items()
        for size in ("256²", "4K")
    ]
    cases += [
        Case("commands", name, size, "", partial(images.prepare_command, command_line, image_directory))
        for name, size, command_line in command_lines
    ]
    prepare_import = partial(images.prepare_command, "-c 'import torch, timm'", None)
    cases += [
        Case("commands", "import torch, timm", "1024²", "", prepare_import, is_baseline=True),
        Case(
            "commands",
            "lite cut-out, ONNX",
            "1024²",
            "",
            partial(images.prepare_onnx_command, image_directory),
        ),
    ]
    return cases + (runpy.run_path(str(peers))["CASES"] if peers else [])


def measure_case_by_index(index: int, arguments: argparse.Namespace) -> Result:
    """Takes an index, since a peer's case cannot be pickled for a new process."""
    return measure_case(list_cases(arguments.photos, arguments.peers)[index], arguments.device)
