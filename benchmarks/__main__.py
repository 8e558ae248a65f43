"""Time wigseg and its peers sequentially, and print one table."""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.cases import list_cases, measure_case_by_index
from benchmarks.measure import SIZES
from benchmarks.report import format_table, plot_scaling


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "--tasks",
        nargs="+",
        choices=["backbone", "training", "flagship", "shipped", "cut-out", "metrics", "commands"],
    )
    parser.add_argument("--sizes", nargs="+", choices=list(SIZES))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--photos", type=Path, metavar="DIR", help="real images for the included models")
    parser.add_argument(
        "--peers", type=Path, metavar="FILE", help="a Python file with a list CASES of additional cases"
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="plot the backbones' time and memory")
    arguments = parser.parse_args()

    timings = []
    for index, case in enumerate(list_cases(arguments.photos, arguments.peers)):
        is_selected = case.task in (arguments.tasks or [case.task]) and case.sizes & {
            *(arguments.sizes or SIZES)
        }
        if is_selected or case.task == "roofline":
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                result = pool.submit(measure_case_by_index, index, arguments).result()
            print(
                f"{case.task}, {case.name}, {case.size} {case.precision}: {result.seconds:.3g} s",
                file=sys.stderr,
            )
            timings.append((case, result))
    print(format_table(timings))
    if arguments.plot:
        plot_scaling(timings, arguments.plot)


if __name__ == "__main__":
    main()
