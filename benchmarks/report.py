"""The table and the plot."""

from math import prod
from pathlib import Path

from benchmarks.measure import SIZES, Case, Result

Timings = list[tuple[Case, Result]]


def format_table(timings: Timings) -> str:
    """Markdown. Speed is relative to the last baseline of the same task, size and precision."""
    baselines = {
        (case.task, size, case.precision): result.seconds
        for case, result in timings
        if case.is_baseline
        for size in case.sizes
    }
    flop_rates = {
        case.precision: (result.flops or 0) / result.seconds
        for case, result in timings
        if case.task == "roofline"
    }
    tasks = list(dict.fromkeys(case.task for case, _ in timings))
    lines = [
        "| Task | What | Size | Precision | Seconds | Speed | ns/pixel | Peak GB | Time / roofline | Note |",
        "| --- | --- | --- | --- | ---: | ---: | ---: | ---: | ---: | --- |",
    ]
    for case, result in sorted(timings, key=lambda row: (tasks.index(row[0].task), prod(SIZES[row[0].size]))):
        baseline = baselines.get((case.task, case.size, case.precision))
        flop_rate = flop_rates.get(case.precision)
        notes = [
            f"max {result.max_seconds:.2f} s" if result.max_seconds else "",
            f"activations {result.activation_bytes / 1e6:.0f} MB" if result.activation_bytes else "",
            f"{flop_rate / 1e9:.0f} GFLOP/s" if flop_rate and case.task == "roofline" else "",
        ]
        is_per_pixel = case.task in ("backbone", "flagship", "shipped")
        cells = [
            *(
                case.task,
                case.name,
                "" if case.task == "roofline" else case.size,
                case.precision,
                f"{result.seconds:.3g}",
            ),
            f"{baseline / result.seconds:.1f}×" if baseline else "",
            f"{result.seconds * 1e9 / prod(SIZES[case.size]):.0f}" if is_per_pixel else "",
            f"{result.peak_bytes / 1e9:.2f}" if case.task not in ("roofline", "metrics", "commands") else "",
            f"{result.seconds * flop_rate / result.flops:.2f}" if flop_rate and result.flops else "",
            "".join(notes),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def plot_scaling(timings: Timings, path: Path) -> None:
    """The backbones' time and memory against pixels."""
    from matplotlib.figure import Figure

    curves: dict[str, list[tuple[float, float, float]]] = {}
    for case, result in timings:
        if case.task == "backbone":
            point = (prod(SIZES[case.size]) / 1e6, result.seconds, result.peak_bytes / 1e9)
            curves.setdefault(f"{case.name}, {case.precision}", []).append(point)
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    time_axes, memory_axes = figure.subplots(1, 2)
    for label, points in curves.items():
        pixels, seconds, memory = zip(*sorted(points), strict=True)
        width = 2.5 if label.startswith("WiGNet-Ti,") else 1.2
        time_axes.loglog(pixels, seconds, "o-", label=label, linewidth=width, markersize=4)
        memory_axes.semilogx(pixels, memory, "o-", linewidth=width, markersize=4)
    tick_sizes = ("256²", "512²", "1024²", "4K", "8K")
    for axes, title in (
        (time_axes, "Seconds per forward pass"),
        (memory_axes, "Peak memory of the process, GB"),
    ):
        axes.set_xticks([prod(SIZES[size]) / 1e6 for size in tick_sizes], tick_sizes)
        axes.set_title(title, loc="left")
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    time_axes.yaxis.set_major_formatter("{x:g}")
    memory_axes.set_ylim(bottom=0)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=110)
