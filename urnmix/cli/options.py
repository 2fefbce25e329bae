"""Options that are common to several commands, and parsers for their values."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click import option

import urnmix as um
from urnmix.errors import InvalidArgumentError


def format_model_name(class_name: str) -> str:
    """Return a class's --model value: dirichlet-multinomial for DirichletMultinomialMixture."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "-", class_name.removesuffix("Mixture")).lower()


PUBLIC_MODELS = [*(name for name in um.__all__ if name.endswith("Mixture")), "KMeans", "LDA", "HMM"]
PATH = click.Path(path_type=Path)


def combine_decorators(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Return one decorator that is equivalent to stacking ``decorators`` from top to bottom."""

    def apply_decorators(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def list_option_names(*decorators: Callable[[Any], Any]) -> list[str]:
    """Return the parameter names of the options that these decorators add."""
    command = combine_decorators(*decorators)(click.Command("options"))
    return [parameter.name for parameter in command.params]


def _parse_number_or_string(text: str) -> int | float | str:
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            pass
    return text


def parse_k_or_names(text: str) -> int | list[str]:
    """Parse a cluster count such as "3", or cluster names such as "ill,well"."""
    return [name.strip() for name in text.split(",")] if "," in text else int(text)


def _parse_floats(text: str) -> float | list[float]:
    return [float(part) for part in text.split(",")] if "," in text else float(text)


def parse_named_lists(entries: tuple[str, ...]) -> dict[str, list[str]]:
    """Parse entries such as "Iraq=iraq,troops". The values of a repeated name are concatenated."""
    values_by_name: dict[str, list[str]] = {}
    for entry in entries:
        name, _, values = entry.rpartition("=")
        if not name.strip():
            raise InvalidArgumentError(f"Write {entry!r} as NAME=FIRST,SECOND.")
        values_by_name.setdefault(name.strip(), []).extend(
            value.strip() for value in values.split(",") if value.strip()
        )
    return values_by_name


def parse_k_values(text: str) -> list[int]:
    """Parse a range such as "1-8", a list such as "2,4,8", or "8", which means 1 to 8."""
    if text.isdigit():
        text = f"1-{text}"
    values: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,4})(?:\s*(?:-|:|\.\.)\s*(\d{1,4}))?\s*", part)
        if not match:
            raise ValueError("write a range such as 1-8, or a list such as 2,4,8")
        values += range(int(match[1]), int(match[2] or match[1]) + 1)
    return values


file_format_options = combine_decorators(
    option(
        "--format",
        metavar="NAME",
        help="csv, lines, xlsx, jsonl, parquet, sav, dta, biom, mtx, npz or lda-c.",
    ),
    option("--sheet", metavar="NAME", help="The sheet of a workbook."),
    option("--header", type=int, metavar="ROW", help="The row of the column names, from 1."),
    option("--no-header", is_flag=True, help="The table has no column names."),
    option(
        "--skip-row",
        "skip_rows",
        type=int,
        multiple=True,
        metavar="ROW",
        help="Leave this row out. Repeatable.",
    ),
    option(
        "--keep-row",
        "keep_rows",
        type=int,
        multiple=True,
        metavar="ROW",
        help="This row is data. Repeatable.",
    ),
    option("--separator", metavar="CHAR", help="Between cells, if it is not found unaided."),
    option("--encoding", metavar="NAME", help="If not UTF-8, UTF-16 or cp1252."),
    option("--transpose", is_flag=True, help="The file has a row for each feature."),
    option("--no-transpose", is_flag=True, help="Cluster the rows, even if they are taxa."),
    option(
        "--missing", metavar="[COL=]VALUE", multiple=True, help="Marks a missing cell. Repeatable."
    ),
    option(
        "--not-missing",
        metavar="[COL=]VALUE",
        multiple=True,
        help="Is an answer, as NA may be. Repeatable.",
    ),
    option("--pattern", help="Fields in the ids or paths, such as '{author}/{date:%Y-%m-%d}.txt'."),
    option("--vocabulary", type=PATH, help="Feature names for a matrix, one to a line."),
    option("--ids", type=PATH, help="Row names for a matrix, one to a line."),
    option("--text", metavar="COL", help="The column of documents."),
    option("--id", metavar="COL", help="The column that names the rows."),
    option(
        "--drop-incomplete",
        is_flag=True,
        help="Drop rows that lack a covariate, group or design column.",
    ),
)
data_options = combine_decorators(
    file_format_options,
    option("--column", "columns", metavar="COL", multiple=True, help="A feature. Repeatable."),
    option("--exclude", metavar="COL", multiple=True, help="Not a feature. Repeatable."),
    option(
        "--include",
        metavar="COL",
        multiple=True,
        help="A feature, whatever it looks like. Repeatable.",
    ),
    option(
        "--positive",
        metavar="[COL=]VALUE",
        multiple=True,
        help="The level that counts as 1. Repeatable.",
    ),
    option("--case-sensitive", is_flag=True, help="Letter case tells levels apart."),
    option("--ignore-case", is_flag=True, help="It does not."),
    option("--weights", metavar="COL", help="The column of frequency weights."),
    option("--exact-weights", is_flag=True, help="They are frequencies, however large."),
    option("--survey-weights", metavar="COL", help="The column of sampling weights."),
    option("--strata", metavar="COL", help="The strata of a survey."),
    option("--sampling-units", metavar="COL", help="Its primary sampling units."),
    option("--no-sampling-units", is_flag=True, help="It has none."),
    option(
        "--covariate",
        "covariates",
        metavar="COL",
        multiple=True,
        help="Predicts membership; or a formula, as party*date. Repeatable.",
    ),
    option("--groups", metavar="COL", help="Each row's author, site or batch."),
    option("--known", metavar="COL", help="The clusters of some rows; empty for the others."),
    option("--long", nargs=3, metavar="ROW FEATURE COUNT", help="The columns of a long table."),
    option("--sequence", metavar="COL", help="For hmm: the column that says whose step a row is."),
    option("--time", metavar="COL", help="For hmm: the column that orders the steps."),
    option("--stop-words", metavar="NAME", help="A language, none, or a file of words."),
    option("--stop-word", metavar="WORD", multiple=True, help="Add to those. Repeatable."),
    option("--stem", metavar="LANGUAGE", help="Snowball stemming, such as english."),
    option("--ngrams", type=int, help="The longest run of words to count."),
    option(
        "--min-df", type=_parse_number_or_string, metavar="N", help="Drop words in fewer documents."
    ),
    option(
        "--max-df",
        type=_parse_number_or_string,
        metavar="SHARE",
        help="Drop words in more documents.",
    ),
    option("--max-features", type=int, help="Keep only the commonest words."),
)
model_options = combine_decorators(
    option(
        "--model",
        metavar="NAME",
        help=f"{', '.join(map(format_model_name, PUBLIC_MODELS))}. By default, from the data.",
    ),
    option(
        "--concentration",
        type=_parse_number_or_string,
        metavar="A",
        help="Of the clusters' prior, or auto.",
    ),
    option(
        "--weight-concentration",
        type=_parse_floats,
        metavar="G",
        help="Of the weights' prior; or one a cluster, as 9,1.",
    ),
    option("--priors", type=PATH, help="A JSON file of priors by feature and cluster."),
    option(
        "--keywords", metavar="NAME=WORD,WORD", multiple=True, help="Seed a cluster. Repeatable."
    ),
    option(
        "--item",
        "items",
        metavar="COL=KIND",
        multiple=True,
        help="For mixed: poisson, normal or categorical. Repeatable.",
    ),
    option(
        "--dependent", metavar="COL,COL", multiple=True, help="Items that go together. Repeatable."
    ),
    option("--no-wording", is_flag=True, help="Leave each group's own wording in."),
    option(
        "--emission",
        type=click.Choice(["categorical", "bernoulli", "multinomial"]),
        help="For hmm.",
    ),
    option("--scheduler", metavar="ADDRESS", help="Run on the Dask cluster at this address."),
    option("--tfidf", is_flag=True, help="For kmeans."),
    option("--seed", type=int, help="One seed gives one result."),
)
effort_option = option(
    "--effort", type=click.Choice(["low", "normal", "high"]), help="How long to search."
)
chain_options = combine_decorators(
    option("--draws", type=int, help="A chain."),
    option("--tune", type=int, help="Warm-up draws a chain."),
    option("--chains", type=int, help="4 by default."),
)
console_options = combine_decorators(
    option("--json", "as_json", is_flag=True, help="Print one JSON object and nothing else."),
    option("--quiet", "-q", is_flag=True, help="Print no progress and no account of the input."),
    option("--jobs", type=click.IntRange(1), help="Threads; all cores by default."),
)
overwrite_option = option("--overwrite", is_flag=True, help="Replace files that exist.")
report_options = combine_decorators(
    option("--by", metavar="COL", multiple=True, help="Show this column's shares. Repeatable."),
    option("--no-documents", is_flag=True, help="Leave documents and ids out of the report."),
)
output_options = combine_decorators(
    option("--out", type=PATH, help="A folder for the result and its tables."),
    overwrite_option,
    console_options,
)
k_range_option = option(
    "-k",
    "--k",
    "--max-k",
    "ks",
    type=parse_k_values,
    metavar="RANGE",
    help="Such as 1-8 or 2,4,8. By default the data set the range.",
)
saved_k_option = option("-k", type=int, help="Which K of a saved sweep; its best by default.")
