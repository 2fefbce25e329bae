"""Rendering of a result's text and tables for a terminal, a notebook or plain text."""

import html
import io
import math
import re
import sys
from typing import Any

import numpy as np
import pandas as pd

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Heading(str):
    """A text block that is rendered as a section heading."""


type Block = str | pd.DataFrame


def escape_control_characters(text: Any) -> str:
    """Escape the control characters in ``text``, to prevent terminal escape injection."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match.group())[1:-1], str(text))


def _count_decimals(values: pd.Series) -> int:
    magnitude = np.abs(values[np.isfinite(values)].to_numpy()).max(initial=0)
    if magnitude >= 100:
        return 1
    if magnitude >= 2:
        return 2
    return 3 if magnitude >= 0.1 else 4


def format_to_precision(value: float, error: float, min_decimals: int = 3) -> str:
    """Format a value with enough digits to show two significant digits of its ``error``."""
    if not np.isfinite(value):
        return ""
    resolution = max(error, 1e-13 * abs(value)) if error > 0 else 0.0
    decimals = 1 - math.floor(math.log10(resolution)) if resolution > 0 else min_decimals
    if decimals > 7 and 0 < abs(value) < 1e-4:
        return f"{value:.{max(decimals + math.floor(math.log10(abs(value))), 1)}e}"
    return f"{value:z,.{max(decimals, min_decimals)}f}"


def format_estimates(table: pd.DataFrame, error_column: str) -> pd.DataFrame:
    """Return a table of estimates, as text if the usual rounding would hide a standard error."""
    numbers = table.select_dtypes("number")
    errors = table[error_column]
    resolution = 10.0 ** -min(_count_decimals(numbers[name]) for name in numbers)
    if not (errors[errors > 0] < resolution).any():
        return table
    text_columns = {
        name: [format_to_precision(*pair, min_decimals=0) for pair in zip(values, errors)]
        for name, values in numbers.items()
    }
    return table.assign(**text_columns)


def format_table_cells(table: pd.DataFrame) -> pd.DataFrame:
    """Return ``table`` with every cell as display text, rounded per column."""

    def format_column(values: pd.Series) -> list[str]:
        if values.dtype.kind == "b":
            return ["" if pd.isna(value) else ("yes" if value else "no") for value in values]
        if values.dtype.kind not in "fiu":
            return ["" if pd.isna(value) else escape_control_characters(value) for value in values]
        decimals = _count_decimals(values)
        if values.dtype.kind == "f" and values.hasnans and (values.dropna() % 1 == 0).all():
            decimals = 0  # a missing value converts an integer column to float
        format_spec = "," if values.dtype.kind != "f" else f"z,.{decimals}f"
        return ["" if pd.isna(value) else format(value, format_spec) for value in values]

    cells = {index: format_column(table.iloc[:, index]) for index in range(table.shape[1])}
    return pd.DataFrame(cells, table.index).set_axis(table.columns, axis=1)


def build_renderable(blocks: list[Block]) -> Any:
    """Return ``blocks`` as a rich renderable. All text is literal, never parsed as markup."""
    from rich import box
    from rich.console import Group
    from rich.table import Table
    from rich.text import Text

    parts: list[Any] = []
    # ASCII, so that any output encoding can represent it.
    header_rule = box.Box("    \n    \n -- \n" + "    \n" * 5, ascii=True)
    for block in blocks:
        if isinstance(block, str):
            parts.append(
                Text(
                    escape_control_characters(block),
                    style="bold" if isinstance(block, Heading) else "",
                )
            )
            continue
        table = Table(box=header_rule, pad_edge=False, collapse_padding=True)
        table.add_column(Text(escape_control_characters(block.index.name or "")), overflow="fold")
        for name, dtype in zip(block.columns, block.dtypes):
            is_numeric = dtype.kind in "fiub"
            table.add_column(
                Text(escape_control_characters(name)),
                justify="right" if is_numeric else "left",
                overflow="fold",
            )
        for label, *cells in format_table_cells(block).itertuples():
            table.add_row(Text(escape_control_characters(label)), *map(Text, cells))
        parts.append(table)
    return Group(*parts)


def render_html(blocks: list[Block]) -> str:
    """Return ``blocks`` as escaped HTML."""
    elements = []
    for block in blocks:
        if isinstance(block, str):
            tag = "h4" if isinstance(block, Heading) else "p"
            elements.append(f"<{tag}>{html.escape(block)}</{tag}>")
        else:
            elements.append(format_table_cells(block).to_html(escape=True, border=0))
    return "\n".join(elements)


class Printable:
    """A result that prints as sentences and tables."""

    def build_blocks(self) -> list[Block]:
        """Return the sentences and tables that describe this result."""
        raise NotImplementedError

    def __rich__(self) -> Any:
        return build_renderable(self.build_blocks())

    def __repr__(self) -> str:
        from rich.console import Console

        buffer = io.StringIO()
        blocks = self.build_blocks()
        width = max([100, *(10 * block.shape[1] for block in blocks if not isinstance(block, str))])
        Console(file=buffer, width=width, color_system=None, force_jupyter=False).print(
            build_renderable(blocks)
        )
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines()).strip("\n")

    def __str__(self) -> str:
        """Return `repr`, with the characters that standard output cannot encode escaped."""
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return repr(self).encode(encoding, "backslashreplace").decode(encoding)

    def _repr_html_(self) -> str:
        return render_html(self.build_blocks())
