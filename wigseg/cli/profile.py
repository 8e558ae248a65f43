"""`wigseg profile`."""

import argparse

from wigseg.cli.arguments import (
    add_cfg_options_argument,
    add_device_argument,
    add_import_argument,
    add_overwrite_argument,
    parse_positive_int,
    parse_size,
)
from wigseg.errors import escape_control_characters
from wigseg.io.provenance import Provenance, hash_values
from wigseg.io.results import check_output_path, write_json_result

FORMAT_VERSION = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a config or its name, a checkpoint, or a URL such as wigseg://lite")
    inputs = parser.add_mutually_exclusive_group()
    inputs.add_argument(
        "--sizes",
        nargs="+",
        type=parse_size,
        default=[(1024, 1024)],
        metavar="WxH",
        help="(default: 1024x1024)",
    )
    inputs.add_argument("--photo", metavar="FILE", help="a real image, on which confident tiles are skipped")
    add_device_argument(parser)
    parser.add_argument(
        "--precision", choices=["float32", "bfloat16"], default="float32", help="(default: float32)"
    )
    parser.add_argument(
        "--depth", type=parse_positive_int, default=1, help="the submodule depth (default: 1)"
    )
    parser.add_argument(
        "--repeats", type=parse_positive_int, default=3, help="the number of timed runs (default: 3)"
    )
    parser.add_argument("--json", metavar="FILE", help="save the measurements")
    add_overwrite_argument(parser)
    add_cfg_options_argument(parser)
    add_import_argument(parser)


def run_command(arguments: argparse.Namespace) -> None:
    provenance = Provenance(hash_values(arguments.model, arguments.sizes, arguments.photo), "profile")
    if arguments.json:
        check_output_path(arguments.json, provenance, arguments.overwrite)

    import torch

    from wigseg.accelerate.devices import resolve_device
    from wigseg.io.images import read_image, to_model_input
    from wigseg.profiling.measurement import measure_costs
    from wigseg.profiling.table import format_cost_table
    from wigseg.profiling.targets import ProfileTarget, build_model

    device = resolve_device(arguments.device)
    if arguments.photo:
        images = [torch.tensor(to_model_input(read_image(arguments.photo)))]
    else:
        images = [torch.randint(256, (*shape, 3), dtype=torch.uint8) for shape in arguments.sizes]
    model = build_model(arguments.model, arguments.cfg_options).to(device)
    thread_count = torch.get_num_threads()
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{device} (threads: {thread_count})"
    )
    model_name, results = escape_control_characters(arguments.model), []
    for image in images:
        target = ProfileTarget(model, image.to(device), arguments.precision, dense=not arguments.photo)
        costs, (height, width) = measure_costs(target, arguments.depth, arguments.repeats), image.shape[:2]
        print(f"{model_name} at {width}×{height}, {target.describe_settings()}, on {hardware}")
        print(format_cost_table(costs), end="\n\n")
        module_costs = {name: cost._asdict() for name, cost in costs.items()}
        results.append({"width": width, "height": height, "parts": module_costs})
    if arguments.json:
        metadata = {"model": arguments.model, "device": hardware, "inference": target.describe_settings()}
        document = {"format_version": FORMAT_VERSION, **metadata, "results": results}
        write_json_result(arguments.json, document, provenance, arguments.overwrite)
