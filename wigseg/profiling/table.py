"""Formats costs as a text table."""

from wigseg.errors import escape_control_characters
from wigseg.profiling.measurement import Cost

_COLUMNS = {"M parameters": (1e6, 3), "GFLOPs": (1e9, 2), "ms": (1e-3, 1), "Peak MB": (1e6, 1)}


def format_cost_table(costs: dict[str, Cost]) -> str:
    rows = [["Module", *_COLUMNS]]
    for name, cost in costs.items():
        columns = zip(cost, _COLUMNS.values(), strict=True)
        numbers = [
            "-" if value is None else f"{value / unit:.{digits}f}" for value, (unit, digits) in columns
        ]
        rows.append([escape_control_characters(name), *numbers])
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, values, widths)]) for name, *values in rows
    )
