"""`wigseg evaluate`."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from wigseg.cli.arguments import add_overwrite_argument, parse_positive_int
from wigseg.errors import WigsegError, escape_control_characters
from wigseg.io.provenance import Provenance, hash_values
from wigseg.io.results import check_output_path, write_json_result, write_verbatim_result

if TYPE_CHECKING:
    from wigseg.evaluation.directories import Evaluation

TEXT_OUTPUTS = ("json", "csv", "markdown", "latex", "per_image", "html")


def add_metric_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weighted-f", action="store_true", help="add Fm_weighted, which is slow")
    parser.add_argument("--hce", action="store_true", help="add the human correction effort, which is slow")
    parser.add_argument("--matting", action="store_true", help="add the alpha errors SAD, MSE, Grad and Conn")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "predictions", nargs="+", type=Path, metavar="PREDICTIONS", help="one directory per method"
    )
    parser.add_argument("masks", type=Path, metavar="MASKS", help="the directory of ground-truth masks")
    parser.add_argument(
        "--datasets",
        nargs="*",
        metavar="NAME",
        help="each directory has one subdirectory per dataset (without NAME: all those in MASKS)",
    )
    parser.add_argument("--photos", type=Path, metavar="DIR", help="the images, if they are not beside MASKS")
    parser.add_argument("--resize", action="store_true", help="resize each prediction to its mask's shape")
    add_metric_arguments(parser)
    parser.add_argument("--workers", type=parse_positive_int, metavar="N", help="(default: all cores)")
    add_overwrite_argument(parser)

    tables = parser.add_argument_group("tables")
    tables.add_argument("--names", nargs="+", metavar="NAME", help="one method name per directory")
    tables.add_argument("--metrics", nargs="+", metavar="KEY", help="the columns, such as Sm Fm_max MAE")
    for name in ("json", "csv", "markdown", "latex"):
        tables.add_argument(f"--{name}", type=Path, metavar="FILE", help="write the table in this format")
    layout = tables.add_mutually_exclusive_group()
    layout.add_argument(
        "--digits", type=parse_positive_int, metavar="N", help="(default: 3 in LaTeX, 4 in Markdown)"
    )
    layout.add_argument(
        "--long", action="store_true", help="in Markdown and LaTeX, one row per method and dataset"
    )
    tables.add_argument("--per-image", type=Path, metavar="FILE", help="write each image's scores as CSV")
    tables.add_argument(
        "--html", type=Path, metavar="FILE", help="write a report with curves and the worst images"
    )

    figures = parser.add_argument_group("figures", "A figure's path ends in .pdf, .png or .jpg.")
    list_kwargs: dict = {"nargs": "+", "action": "extend", "default": [], "type": Path, "metavar": "FILE"}
    figures.add_argument(
        "--curves", **list_kwargs, help="draw the precision-recall and F curves; .csv tabulates them"
    )
    figures.add_argument(
        "--sheet", **list_kwargs, help="draw a comparison grid of the images where the methods differ most"
    )
    figures.add_argument(
        "--sheet-rows", type=parse_positive_int, default=6, metavar="N", help="(default: 6 images)"
    )
    figures.add_argument(
        "--sheet-by", default="Sm", metavar="KEY", help="the metric that ranks the images (default: Sm)"
    )


def _derive_method_names(directories: Sequence[Path]) -> list[str]:
    """Return the shortest trailing path components that are unique."""
    components = [directory.absolute().parts for directory in directories]
    for length in range(1, max(map(len, components)) + 1):
        if len(set(names := ["/".join(path[-length:]) for path in components])) == len(names):
            return names
    raise WigsegError(f"PREDICTIONS has a duplicate directory: {', '.join(map(str, directories))}")


def _resolve_methods(directories: Sequence[Path], names: Sequence[str] | None) -> dict[str, Path]:
    names = names or _derive_method_names(directories)
    if not len(directories) == len(names) == len(set(names)):
        raise WigsegError(
            f"--names needs a different name for each of the {len(directories)} prediction directories, "
            f"not {', '.join(map(repr, names))}"
        )
    return dict(zip(names, directories, strict=True))


def _parse_metric_keys(flag: str, values: Sequence[str], valid_keys: Sequence[str]) -> list[str]:
    """Parse metric keys case-insensitively. Spaces or commas separate them."""
    keys_by_lowercase = {key.lower(): key for key in valid_keys}
    names = " ".join(values).replace(",", " ").split() or [""]
    if unknown_names := [name for name in names if name.lower() not in keys_by_lowercase]:
        raise WigsegError(f"{flag} accepts {', '.join(valid_keys)}; not {unknown_names[0]!r}")
    return list(dict.fromkeys(keys_by_lowercase[name.lower()] for name in names))


def _is_csv(path: Path) -> bool:
    return path.suffix.lower() == ".csv"


def _build_provenance(arguments: argparse.Namespace, output_type: str) -> Provenance:
    """Scores of the same directories are one result, also after the predictions in them have changed."""
    directories = [os.path.normpath(path) for path in (*arguments.predictions, arguments.masks)]
    return Provenance("evaluation", output_type, variant=hash_values(directories, arguments.datasets))


def _write_text(arguments: argparse.Namespace, output_type: str, path: Path, text: str) -> None:
    write_verbatim_result(path, text, _build_provenance(arguments, output_type), arguments.overwrite)


def _validate_outputs(arguments: argparse.Namespace) -> None:
    """Reject invalid output paths before the evaluation, which is slow."""
    outputs = [(path, name) for name in TEXT_OUTPUTS if (path := getattr(arguments, name))]
    outputs += [(path, name) for name in ("curves", "sheet") for path in getattr(arguments, name)]
    if arguments.sheet and len(arguments.predictions) < 2:
        raise WigsegError("--sheet compares methods, so it needs at least 2 prediction directories, not 1")
    for path, output_type in outputs:
        if sum(path.resolve() == other.resolve() for other, _ in outputs) > 1:
            raise WigsegError(f"{path}: is the path of two outputs")
        if output_type == "sheet" or (output_type == "curves" and not _is_csv(path)):
            from wigseg.visualization.figures import FIGURE_SUFFIXES

            if path.suffix.lower() not in FIGURE_SUFFIXES:
                raise WigsegError(f"{path}: a figure's path ends in .pdf, .png or .jpg")
        check_output_path(path, _build_provenance(arguments, output_type), arguments.overwrite)


def _write_tables(
    arguments: argparse.Namespace,
    evaluations: Sequence[Evaluation],
    computed_keys: list[str],
    requested_keys: list[str],
) -> None:
    from wigseg.evaluation import tables, wide_tables

    nonempty = [evaluation for evaluation in evaluations if evaluation.samples]
    table_keys = requested_keys or computed_keys
    if arguments.json:
        rows = [evaluation.to_row(computed_keys) for evaluation in nonempty]
        is_single_result = len(rows) == 1 and arguments.datasets is None
        document = rows[0].scores if is_single_result else tables.build_results_document(rows)
        write_json_result(arguments.json, document, _build_provenance(arguments, "json"), arguments.overwrite)
    if arguments.csv:
        rows = [evaluation.to_row(table_keys) for evaluation in nonempty]
        _write_text(arguments, "csv", arguments.csv, tables.format_csv_table(rows))
    if arguments.per_image:
        records = [
            [evaluation.dataset, evaluation.method, sample.name, *scores.values()]
            for evaluation in nonempty
            for sample, scores in zip(evaluation.samples, evaluation.per_image, strict=True)
        ]
        header = ["dataset", "method", "image", *nonempty[0].per_image[0]]
        _write_text(arguments, "per_image", arguments.per_image, tables.format_csv([header, *records]))
    if arguments.long:
        rows = [evaluation.to_row(table_keys) for evaluation in evaluations]
        markdown, latex = tables.format_markdown_table(rows), tables.format_latex_table(rows)
    else:
        # With several datasets, a table of all keys is wider than a page.
        if not requested_keys and len({evaluation.dataset for evaluation in evaluations}) > 1:
            table_keys = [key for key in wide_tables.DEFAULT_METRIC_KEYS if key in computed_keys]
        rows = [evaluation.to_row(table_keys) for evaluation in evaluations]
        markdown = wide_tables.format_markdown_table(rows, arguments.digits or 4)
        latex = wide_tables.format_latex_table(rows, arguments.digits or 3)
    for output_type, text in (("markdown", markdown), ("latex", latex)):
        if path := getattr(arguments, output_type):
            _write_text(arguments, output_type, path, text)


def _write_figures(arguments: argparse.Namespace, evaluations: Sequence[Evaluation], sheet_by: str) -> None:
    from wigseg.evaluation.comparison_grid import draw_comparison_grid
    from wigseg.evaluation.curves import draw_curves, format_curves_csv
    from wigseg.visualization.figures import write_figure

    for path in arguments.curves:
        if _is_csv(path):
            _write_text(arguments, "curves", path, format_curves_csv(evaluations))
        else:
            write_figure(
                path, draw_curves(evaluations), _build_provenance(arguments, "curves"), arguments.overwrite
            )
    if arguments.sheet:
        comparison_grid = draw_comparison_grid(evaluations, sheet_by, arguments.sheet_rows)
        for path in arguments.sheet:
            write_figure(path, comparison_grid, _build_provenance(arguments, "sheet"), arguments.overwrite)


def run_command(arguments: argparse.Namespace) -> None:
    from wigseg.evaluation.directories import plan_evaluations, run_evaluations
    from wigseg.evaluation.scores import DATASET_LEVEL_KEYS, METRIC_KEYS, OPTIONAL_KEYS, STANDARD_KEYS
    from wigseg.evaluation.tables import format_terminal_table

    methods = _resolve_methods(arguments.predictions, arguments.names)
    requested_keys = (
        _parse_metric_keys("--metrics", arguments.metrics, METRIC_KEYS) if arguments.metrics else []
    )
    sheet_by, *extra_keys = _parse_metric_keys(
        "--sheet-by", [arguments.sheet_by], [key for key in METRIC_KEYS if key not in DATASET_LEVEL_KEYS]
    )
    if extra_keys:
        raise WigsegError(f"--sheet-by accepts one metric, not {arguments.sheet_by!r}")
    options = [
        option
        for option, keys in OPTIONAL_KEYS.items()
        if getattr(arguments, option) or {*requested_keys, sheet_by}.intersection(keys)
    ]
    computed_keys = [*STANDARD_KEYS, *(key for option in options for key in OPTIONAL_KEYS[option])]
    _validate_outputs(arguments)

    evaluations, warnings = plan_evaluations(methods, arguments.masks, arguments.datasets, arguments.photos)
    run_evaluations(evaluations, options, arguments.resize, arguments.workers)
    table_keys = requested_keys or computed_keys
    print(format_terminal_table([evaluation.to_row(table_keys) for evaluation in evaluations]))
    warnings += [
        f"{evaluation.method} on {evaluation.dataset}: {evaluation.resized_count} predictions were resized"
        for evaluation in evaluations
        if evaluation.resized_count
    ]
    for warning in warnings:
        print(escape_control_characters(warning), file=sys.stderr)

    _write_tables(arguments, evaluations, computed_keys, requested_keys)
    if arguments.html:
        from wigseg.evaluation.report import render_html_report

        _write_text(arguments, "html", arguments.html, render_html_report(evaluations, table_keys))
    if arguments.curves or arguments.sheet:
        _write_figures(arguments, evaluations, sheet_by)
