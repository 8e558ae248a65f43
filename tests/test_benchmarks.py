import importlib
import pkgutil
import sys

import numpy as np
import pytest
import torch

import benchmarks
from benchmarks import accuracy, cutouts, gpu_check, measure, networks
from benchmarks.cases import list_cases
from benchmarks.report import format_table, plot_scaling


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(benchmarks.__path__)])
def test_benchmark_module_imports(name):
    importlib.import_module(f"benchmarks.{name}")


def test_gpu_check_test_files_exist():
    assert all((gpu_check.ROOT / path).is_file() for path in gpu_check.TESTS)


def test_small_cases_produce_table_and_plot(tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "MIN_SECONDS_PER_CASE", 1e-6)
    tasks = ("roofline", "backbone", "metrics")
    cases = [
        c
        for c in list_cases(None, None)
        if c.task in tasks and c.size == "256²" and c.precision != "bfloat16"
    ]
    timings = [(case, measure.measure_case(case, "cpu")) for case in cases]
    assert len(format_table(timings).splitlines()) == 2 + len(cases)
    flops = next(result.flops for case, result in timings if case.name == "WiGNet-Ti")
    assert flops == pytest.approx(2 * 2.1e9, rel=0.1)  # The paper's 2.1 GMACs.
    plot_scaling(timings, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 0


def test_4k_rows_report_speed_relative_to_pgnet():
    cases = {
        (c.name, c.size): c for c in list_cases(None, None) if (c.task, c.precision) == ("shipped", "float32")
    }
    seconds = {("PGNet", "1024²"): 3, ("lite", "4K"): 2}
    table = format_table([(cases[key], measure.Result(x, None, 0, None, None)) for key, x in seconds.items()])
    assert "| lite | 4K | float32 | 2 | 1.5× |" in table


def test_global_graph_receptive_field_exceeds_window():
    x = torch.randn(1, 3, 32, 512)
    changed = x.clone()
    changed[..., :64] *= -1
    for build, is_global in ((networks.build_wignet, False), (networks.build_global_graph, True)):
        model = build((32, 512)).eval()
        with torch.no_grad():
            assert torch.equal(model(x)[0][..., 64:], model(changed)[0][..., 64:]) != is_global


def test_count_small_components_counts_foreground_and_background():
    mask = np.zeros((200, 200), np.uint8)
    mask[50:150, 50:150] = mask[:3, :3] = mask[180:, 180:] = 255
    mask[60:62, 60:62] = mask[90:110, 90:110] = 0
    assert accuracy.count_small_components(mask) == 2


def test_cutout_metrics_detect_semi_transparent_artifacts():
    alpha = np.zeros((400, 400), np.uint8)
    alpha[100:300, 100:300], alpha[190:210, 190:210] = 255, 0
    assert cutouts.is_clean(alpha) and cutouts.compute_artifact_ratio(alpha) == 0
    for region, value in ((np.s_[:10, :10], 17), (np.s_[120:130, 120:130], 239)):
        with_artifact = alpha.copy()
        with_artifact[region] = value
        assert not cutouts.is_clean(with_artifact) and cutouts.compute_artifact_ratio(
            with_artifact
        ) == 100 / (200**2 - 20**2)


def test_accuracy_scores_every_variant(trained_work_dir, dataset_root, monkeypatch, capsys):
    names = [*accuracy.VARIANT_OPTIONS, *accuracy.OTHER_VARIANTS]
    flags = [
        "--data",
        str(dataset_root),
        "--checkpoint",
        str(trained_work_dir / "best.pth"),
        "--variants",
        *names,
    ]
    monkeypatch.setattr(sys, "argv", ["accuracy", "test", *flags])
    accuracy.main()
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "| test" in line]
    s_measures = {row[1]: float(row[4]) for row in rows}
    assert (
        list(s_measures) == names and s_measures["default"] > s_measures["ellipse"] > s_measures["constant"]
    )
