"""Tables in the layout of papers: a row per method, and a column group per dataset."""

from collections.abc import Sequence

from wigseg.evaluation.scores import LOWER_IS_BETTER, OPTIONAL_KEYS
from wigseg.evaluation.tables import (
    UNBOUNDED_KEYS,
    ScoreRow,
    count_decimals,
    escape_latex,
    escape_markdown,
    format_latex_row,
    format_markdown_rows,
    is_best,
)

DEFAULT_METRIC_KEYS = (
    "Sm",
    "Fm_max",
    "Fm_weighted",
    "Em",
    "MAE",
    "mBA",
    *OPTIONAL_KEYS["hce"],
    *OPTIONAL_KEYS["matting"],
)
LATEX_SYMBOLS = {
    "MAE": r"$\mathcal{M}$",
    "Sm": r"$S_\alpha$",
    "Em": r"$E_\xi^\mathrm{mean}$",
    "Em_max": r"$E_\xi^\mathrm{max}$",
    "Em_adaptive": r"$E_\xi^\mathrm{adp}$",
    "Fm_max": r"$F_\beta^\mathrm{max}$",
    "Fm_max_pooled": r"$\bar{F}_\beta^\mathrm{max}$",
    "Fm_adaptive": r"$F_\beta^\mathrm{adp}$",
    "Fm_weighted": r"$F_\beta^\omega$",
    "HCE": r"$HCE_\gamma$",
}


def _list_datasets(rows: Sequence[ScoreRow]) -> list[str]:
    return list(dict.fromkeys(row.dataset for row in rows))


def _format_cells_by_method(
    rows: Sequence[ScoreRow], digits: int, bold_template: str, missing_text: str
) -> dict[str, list[str]]:
    """`rows` has every method on every dataset, by dataset. Scores that tie after rounding are all bold."""
    decimals = {key: count_decimals(key, digits) for key in rows[0].scores}
    rounded = [
        row._replace(scores={key: value and round(value, decimals[key]) for key, value in row.scores.items()})
        for row in rows
    ]
    cells: dict[str, list[str]] = {row.method: [] for row in rows}
    for row in rounded:
        for key, value in row.scores.items():
            text = missing_text if value is None else f"{value:.{decimals[key]}f}"
            cells[row.method].append(bold_template % text if is_best(rounded, row, key) else text)
    return cells


def format_markdown_table(rows: Sequence[ScoreRow], digits: int) -> str:
    """Markdown cannot merge cells, so a dataset's name is above its first column."""
    keys, datasets = list(rows[0].scores), _list_datasets(rows)
    groups = [cell for name in datasets for cell in (escape_markdown(name), *[""] * (len(keys) - 1))]
    titles = [f"{escape_markdown(key)} {'↓' if key in LOWER_IS_BETTER else '↑'}" for key in keys]
    body = [
        [escape_markdown(name), *cells]
        for name, cells in _format_cells_by_method(rows, digits, "**%s**", "–").items()
    ]
    return format_markdown_rows(
        [["", *groups], ["Method", *titles * len(datasets)], *body], text_column_count=1
    )


def format_latex_table(rows: Sequence[ScoreRow], digits: int) -> str:
    """Format a `tabular` for the booktabs package."""
    keys, datasets = list(rows[0].scores), _list_datasets(rows)
    groups = [rf"\multicolumn{{{len(keys)}}}{{c}}{{{escape_latex(name)}}}" for name in datasets]
    starts = range(2, 2 + len(keys) * len(datasets), len(keys))
    titles = [
        LATEX_SYMBOLS.get(key, key) + (r"$\downarrow$" if key in LOWER_IS_BETTER else r"$\uparrow$")
        for key in keys
    ]
    columns = "".join("r" if key in UNBOUNDED_KEYS else "c" for key in keys)
    body = _format_cells_by_method(rows, digits, r"\textbf{%s}", "--")
    lines = [
        rf"\begin{{tabular}}{{l{columns * len(datasets)}}}",
        r"\toprule",
        format_latex_row(["", *groups]),
        " ".join(rf"\cmidrule(lr){{{start}-{start + len(keys) - 1}}}" for start in starts),
        format_latex_row(["Method", *titles * len(datasets)]),
        r"\midrule",
        *(format_latex_row([escape_latex(name), *cells]) for name, cells in body.items()),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"
