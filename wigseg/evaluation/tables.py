"""Scores as tables with a row for each method on each dataset.

Names come from users, and stay plain text in every format.
"""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from io import StringIO
from itertools import groupby
from typing import Any, NamedTuple

from wigseg.errors import escape_control_characters
from wigseg.evaluation.scores import LOWER_IS_BETTER, Scores

RESULTS_VERSION = 1
UNBOUNDED_KEYS = ("BDE", "HCE", "SAD", "Grad", "Conn")
_EXTRA_DECIMALS = dict.fromkeys(UNBOUNDED_KEYS, -2) | {"MSE": 1}
_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX_ESCAPES |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
    "`": r"\textasciigrave{}",
}
_LATEX_ESCAPES |= {character: "\\" + character for character in "&%$#_{}"}


class ScoreRow(NamedTuple):
    dataset: str
    method: str
    images: int
    scores: Scores


def count_decimals(key: str, digits: int) -> int:
    """Return the decimals of metric `key` in a table whose scores from 0 to 1 have `digits`."""
    return max(digits + _EXTRA_DECIMALS.get(key, 0), 1)


def format_score(key: str, value: float | None) -> str:
    return "-" if value is None else f"{value:.{count_decimals(key, 4)}f}"


def is_best(rows: Sequence[ScoreRow], row: ScoreRow, key: str) -> bool:
    """Return whether `row` has the best score `key` among two or more methods on its dataset."""
    dataset_scores = [
        score for other in rows if other.dataset == row.dataset and (score := other.scores[key]) is not None
    ]
    return len(dataset_scores) > 1 and row.scores[key] == (min if key in LOWER_IS_BETTER else max)(
        dataset_scores
    )


def escape_markdown(name: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~!$:@])", r"\\\1", escape_control_characters(name))


def escape_latex(name: str) -> str:
    escaped = "".join(
        _LATEX_ESCAPES.get(character, character) for character in escape_control_characters(name)
    )
    return re.sub(r"([-',])(?=\1)", r"\1{}", escaped)  # TeX would join two of these into a ligature.


def format_latex_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def format_markdown_rows(lines: Sequence[Sequence[str]], text_column_count: int) -> str:
    """Format a table with the header `lines[0]`. The columns after the text columns are right-aligned."""
    delimiter_row = ["---"] * text_column_count + ["---:"] * (len(lines[0]) - text_column_count)
    return "".join(f"| {' | '.join(line)} |\n" for line in (lines[0], delimiter_row, *lines[1:]))


def _format_cells(
    rows: Sequence[ScoreRow], escape: Callable[[str], str], bold_template: str
) -> list[list[str]]:
    lines = [[escape(title) for title in ("Dataset", "Method", "Images", *rows[0].scores)]]
    for row in rows:
        scores = [
            (bold_template if is_best(rows, row, key) else "%s") % format_score(key, value)
            for key, value in row.scores.items()
        ]
        lines.append([escape(row.dataset), escape(row.method), str(row.images), *scores])
    return lines


def format_terminal_table(rows: Sequence[ScoreRow]) -> str:
    """Format one table per dataset."""
    tables = []
    for dataset, group in groupby(rows, lambda row: row.dataset):
        dataset_rows = list(group)
        lines = [
            [line[1], *line[3:]] for line in _format_cells(dataset_rows, escape_control_characters, "%s")
        ]
        if not any(row.method for row in dataset_rows):
            lines = [line[1:] for line in lines]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
        image_count = max(row.images for row in dataset_rows)
        tables.append("\n".join([f"{escape_control_characters(dataset)} ({image_count} images)", *body]))
    return "\n\n".join(tables)


def format_markdown_table(rows: Sequence[ScoreRow]) -> str:
    return format_markdown_rows(_format_cells(rows, escape_markdown, "**%s**"), text_column_count=2)


def format_latex_table(rows: Sequence[ScoreRow]) -> str:
    """Format a `tabular` for the booktabs package."""
    cells = _format_cells(rows, escape_latex, r"\textbf{%s}")
    header, *body = map(format_latex_row, cells)
    begin = r"\begin{tabular}{ll" + "r" * (len(cells[0]) - 2) + "}"
    return "\n".join([begin, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])


def format_csv(lines: Iterable[Sequence[Any]]) -> str:
    def escape_cell(cell: Any) -> Any:
        # A spreadsheet would run a cell that starts like a formula.
        is_formula = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
        return "'" + cell if is_formula else cell

    text = StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(escape_cell, line) for line in lines)
    return text.getvalue()


def format_csv_table(rows: Sequence[ScoreRow]) -> str:
    body = ([row.dataset, row.method, row.images, *row.scores.values()] for row in rows)
    return format_csv([["dataset", "method", "images", *rows[0].scores], *body])


def build_results_document(rows: Sequence[ScoreRow], **extra: Any) -> dict[str, Any]:
    return {"format_version": RESULTS_VERSION, **extra, "results": [row._asdict() for row in rows]}
