"""Commands that relate a saved result's clusters to other columns."""

from pathlib import Path
from typing import Any

import click
from click import argument, option

import urnmix as um
from urnmix.cli import options as shared
from urnmix.cli.fit_commands import start_session
from urnmix.cli.loading import (
    load_result,
    optional_source_argument,
    read_training_data,
    saved_argument,
)

_CONTRAST_FILES = ("contrast.csv", "contrast.png")


@click.command()
@saved_argument
@optional_source_argument
@shared.saved_k_option
@option("--by", metavar="COL", multiple=True, help="Give shares for each value. Repeatable.")
@option("--over", metavar="COL", help="A column of dates or numbers.")
@option("--period", type=click.Choice(["day", "week", "month", "quarter", "year"]))
@option("--contrast", nargs=2, metavar="ONE OTHER", help="Compare two values of the first --by.")
@shared.output_options
@shared.file_format_options
def prevalence(
    saved: Path, source: Path | None, contrast: tuple[str, str] | None, **options: Any
) -> None:
    """Give each cluster's share by group and over time, with intervals.

    \b
    Examples:
      urnmix prevalence themes releases.csv --by party --contrast D R
      urnmix prevalence themes releases.csv --over date --out trends
    """
    session = start_session(options)
    file_names = ["prevalence.csv", "prevalence.png"]
    if contrast:
        file_names += _CONTRAST_FILES
    with session.open_context("prevalence.nc", *file_names):
        result = load_result(saved, options["k"])
        estimates = um.prevalence(
            result,
            read_training_data(session, result, source),
            **session.get_keyword_arguments(um.prevalence),
        )
        tables = {"prevalence": estimates.table}
        blocks = estimates.build_blocks()
        if contrast:
            tables["contrast"] = estimates.contrast(*contrast)
            percentage_points = (
                (100 * tables["contrast"])
                .reset_index()
                .replace({"cluster": dict(zip(estimates.names, estimates.captions))})
            )
            blocks += [
                f"{contrast[0]} less {contrast[1]}, in percentage points:",
                percentage_points.set_index("cluster"),
            ]
        if session.output_directory is not None:
            session.save_result(estimates)
            session.write_tables(**{name: table.reset_index() for name, table in tables.items()})
            session.write_figure(estimates.plot(), "prevalence.png")
            if contrast:
                session.write_figure(estimates.plot_contrast(*contrast), "contrast.png")
            for path in (session.output_directory / name for name in _CONTRAST_FILES):
                if not contrast and path.exists():  # it belongs to the overwritten result
                    path.replace(path.with_name(f"previous-{path.name}"))
        session.print_result(tables, *blocks)


@click.command()
@saved_argument
@argument("source", type=shared.PATH)
@argument("column")
@shared.saved_k_option
@option("--distribution", is_flag=True, help="Take numbers as levels.")
@shared.output_options
@shared.file_format_options
def outcomes(saved: Path, source: Path, column: str, **options: Any) -> None:
    """Estimate an outside column in each cluster, corrected for classification error.

    \b
    Example:
      urnmix outcomes three answers.sav income --out income
    """
    session = start_session(options)
    with session.open_context("outcomes.nc", "outcomes.csv", "outcomes.png"):
        result = load_result(saved, options["k"])
        estimates = um.outcomes(
            result,
            read_training_data(session, result, source),
            column,
            **session.get_keyword_arguments(um.outcomes),
        )
        if session.output_directory is not None:
            session.save_result(estimates)
            session.write_tables(outcomes=estimates.table.reset_index())
            session.write_figure(estimates.plot(), "outcomes.png")
        session.print_result(
            {
                "table": estimates.table,
                "statistic": estimates.statistic,
                "p_value": estimates.p_value,
            },
            *estimates.build_blocks(),
        )


@click.command()
@saved_argument
@argument("source", type=shared.PATH)
@argument("covariates", nargs=-1, required=True)
@shared.saved_k_option
@shared.output_options
@shared.file_format_options
def effects(saved: Path, source: Path, covariates: tuple[str, ...], **options: Any) -> None:
    """Regress membership on columns or formulas, leaving the clusters as they are.

    \b
    Example:
      urnmix effects three answers.sav age sex
    """
    session = start_session(options)
    with session.open_context("effects.nc", "effects.csv"):
        result = load_result(saved, options["k"])
        if hasattr(result, "fits"):  # a Sweep
            result = result.result(options["k"])
        data = read_training_data(session, result, source)
        estimates = um.covariate_effects(result, data, list(covariates))
        if session.output_directory is not None:
            session.save_result(estimates)
            session.write_tables(effects=estimates.table.reset_index())
        session.print_result({"table": estimates.table}, *estimates.build_blocks())
