"""The table of all heuristics that urnmix applies to input. The manual shows the same table.

A heuristic only sets options that the user did not specify. If two interpretations remain
plausible, it raises an `InvalidDataError` that names both and the option that selects one.
"""

# ruff: noqa: E501

from collections.abc import Callable
from typing import Any, NamedTuple

from urnmix.data.schema_inference import (
    cells,
    columns,
    family_selection,
    header,
    items,
    lines,
    rows,
    totals,
)


class Heuristic(NamedTuple):
    """One inference rule: its parsing stage, its function, and its three cells in the manual."""

    stage: str
    apply: Callable[[Any], Any]
    evidence: str
    outcome: str
    option: str


# fmt: off
HEURISTICS = [
    Heuristic("lines", lines.detect_separator, "A comma, semicolon, tab, bar or space gives the lines one width", "It separates the cells. Otherwise each line is a document", "separator, format"),
    Heuristic("lines", lines.detect_quoting, "A quotation mark is not closed, and the lines are regular without it", "It is text; in a CSV file, ask", ""),
    Heuristic("object", rows.is_document_mapping, "A JSON file is one object of ten or more strings", "They are documents, and the keys are their ids", ""),
    Heuristic("top", header.skip_title_rows, "The top rows fill few of the columns", "They are titles, and left out", "header"),
    Heuristic("top", header.detect_header_row, "Each cell of the first row is like those below it", "It is data; if it is all distinct numbers, ask", "header"),
    Heuristic("rows", rows.drop_footnote_rows, "The last rows are empty, or hold one remark", "Left out", "keep_rows"),
    Heuristic("rows", rows.drop_extra_header_rows, "A row repeats the names, or has words that no other row has", "Left out if it plainly is a heading; else ask", "skip_rows, keep_rows"),
    Heuristic("rows", totals.drop_summary_rows, "The last rows hold the mean, or another statistic, of those above", "Left out", "keep_rows"),
    Heuristic("rows", totals.drop_total_rows, "A row is the sum of all others, or each run of rows has its sum", "Left out", "keep_rows"),
    Heuristic("rows", rows.detect_transposed_table, "The rows are named as taxa", "The columns are the samples", "transpose"),
    Heuristic("turning", rows.find_feature_name_column, "In a table to be turned, a column has distinct names", "It names the features; other words, taxon ids and shares describe them", "id"),
    Heuristic("text", columns.exclude_date_columns, "A column holds dates", "Set aside", "include"),
    Heuristic("text", columns.detect_text_column, "A column holds running text", "It is the documents; beside several items or counts, ask", "text, exclude"),
    Heuristic("ids", columns.detect_id_columns, "Distinct words; distinct numbers that are crowded or far from the rest; or a name like `doc_id`", "Set aside; the surest gives the ids. If the numbers spread as counts do, ask", "id, include"),
    Heuristic("ids", rows.drop_empty_rows, "A row of a file with ids is wholly empty", "Left out", "keep_rows"),
    Heuristic("columns", cells.detect_sign_levels, "A column holds `+` and `-`", "The dash is an answer", "missing"),
    Heuristic("columns", columns.detect_frequency_column, "A column named like `n` or `weight` stands beside items", "Frequency weights if each pattern has one row; else ask", "weights, include"),
    Heuristic("columns", columns.exclude_metadata_columns, "An empty column of a file, years, a constant unlike the rest, or a name like `label`", "Set aside", "include"),
    Heuristic("columns", totals.exclude_total_columns, "A column is the sum of others in every row", "Set aside", "include"),
    Heuristic("cells", cells.reject_spreadsheet_errors, "A feature holds a spreadsheet error", "Ask", "missing"),
    Heuristic("words", columns.exclude_mismatched_string_columns, "Words among numbers, comments, or words that no other column has", "Set aside", "include"),
    Heuristic("values", cells.reject_merged_cells, "A feature has a merged cell", "Ask", "exclude"),
    Heuristic("values", cells.reject_thousands_separators, "`2.000` among whole numbers", "Ask", ""),
    Heuristic("values", cells.reject_ambiguous_case, "Levels such as `AA` and `Aa` differ only in case", "Ask", "case_sensitive"),
    Heuristic("values", cells.reject_distant_sentinels, "A code such as -99 or 999 lies far from the other values", "Ask", "missing, not_missing"),
    Heuristic("items", items.reject_item_sentinels, "In items, a code such as 9 lies apart from the scale", "Ask", "missing, not_missing"),
    Heuristic("items", items.reject_checkbox_items, "An item has one value and many gaps", "Ask", "missing, not_missing"),
    Heuristic("items", items.reject_mismatched_columns, "A column such as age is of another kind than the other features, or is no taxon among taxa", "Ask", "exclude, include"),
    Heuristic("pair", items.find_negative_level, "One of two levels denies the other, as `no` or `not detected` does", "The other counts as 1. Otherwise the later one does", "positive"),
    Heuristic("model", family_selection.infer_model_family, "On the command line, the cells are plainly counts, items, or items beside measurements", "That model; else ask", "model"),
]
# fmt: on


def apply_heuristics(subject: Any, *stages: str) -> Any:
    """Apply the heuristics of ``stages`` to ``subject`` in table order; return the last result."""
    result = None
    for heuristic in HEURISTICS:
        if heuristic.stage in stages:
            result = heuristic.apply(subject)
    return result
