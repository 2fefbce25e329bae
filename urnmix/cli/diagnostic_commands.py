"""Commands that validate and compare saved results."""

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
from urnmix.errors import InvalidArgumentError


@click.command("goodness-of-fit")
@saved_argument
@shared.saved_k_option
@option("--replicates", type=int, help="Of the bootstrap; 200 by default.")
@option("--seed", type=int)
@shared.output_options
def goodness_of_fit(saved: Path, **options: Any) -> None:
    """Give G², bivariate residuals and standard errors for a mixture of items.

    \b
    Example:
      urnmix goodness-of-fit three --out three-tables
    """
    session = start_session(options)
    table_names = [
        "tests",
        "bivariate_residuals",
        "patterns",
        "classification",
        "weights",
        "components",
        "invariance",
    ]
    file_stems = {
        name: name.replace("_", "-").replace("components", "items") for name in table_names
    }
    with session.open_context("goodness.nc", *(f"{stem}.csv" for stem in file_stems.values())):
        goodness = um.goodness_of_fit(
            load_result(saved, options["k"]), **session.get_keyword_arguments(um.goodness_of_fit)
        )
        tables = {name: getattr(goodness, name) for name in table_names}
        if session.output_directory is not None:
            session.save_result(goodness)
            session.write_tables(
                **{
                    file_stems[name]: table.reset_index(allow_duplicates=True)
                    for name, table in tables.items()
                    if len(table)
                }
            )
        session.print_result(tables | {"criteria": goodness.criteria}, *goodness.build_blocks())


@click.command()
@saved_argument
@shared.saved_k_option
@option("--replicates", type=int, help="200 by default.")
@shared.console_options
def check(saved: Path, k: int | None, **options: Any) -> None:
    """Run posterior predictive checks.

    \b
    Example:
      urnmix check three/posterior.nc
    """
    session = start_session(options)
    with session.open_context():
        checks = um.check(
            load_result(saved, k, "posterior"), **session.get_keyword_arguments(um.check)
        )
    summary = {"passed": checks.passed, "table": checks.table, "pairs": checks.pairs.head(20)}
    session.print_result(
        summary | {"worst_rows": checks.worst_rows.head(20)}, *checks.build_blocks()
    )


@click.command()
@saved_argument
@shared.saved_k_option
@option("--refits", type=int, help="20 by default.")
@option("--seed", type=int)
@shared.output_options
def stability(saved: Path, k: int | None, **options: Any) -> None:
    """Fit afresh to parts of the rows, and see which rows and clusters come back.

    \b
    Example:
      urnmix stability three/fit.nc --out three-stable
    """
    from urnmix.results.naming import as_cluster_result
    from urnmix.results.sweep import Sweep

    session = start_session(options)
    with session.open_context("stability.nc", "memberships.csv"):
        result = load_result(saved, k)
        if isinstance(result, Sweep):
            result = result.result(k)
        else:
            result = getattr(result, "result", result)  # unwrap a saved Stability
        stability_result = um.stability(result, **session.get_keyword_arguments(um.stability))
        if session.output_directory is not None:
            session.save_result(stability_result)
            session.write_tables(
                memberships=as_cluster_result(stability_result).tabulate_memberships()
            )
        summary = {
            "agreement": stability_result.agreement,
            "clusters": stability_result.clusters,
            "rows": stability_result.rows,
        }
        session.print_result(summary, *stability_result.build_blocks())


@click.command("check-prior")
@saved_argument
@shared.saved_k_option
@shared.console_options
def check_prior(saved: Path, k: int | None, **options: Any) -> None:
    """Check the prior against the data, and refit under others.

    \b
    Example:
      urnmix check-prior three/fit.nc
    """
    from xarray import DataTree

    from urnmix.diagnostics.check import run_predictive_checks
    from urnmix.results.naming import as_cluster_result

    session = start_session(options)
    with session.open_context():
        result = load_result(saved, k)
        if not isinstance(result, DataTree):
            result = load_result(saved, k, "fit")
        sensitivity = um.check_prior(result)
        clustering = as_cluster_result(result)
        predictive_checks = run_predictive_checks(
            clustering.model_frame, None, 200, clustering.fitted_model.seed
        )
    session.print_result(
        {"sensitivity": sensitivity.table, "predictive": predictive_checks.table},
        *predictive_checks.build_blocks(),
        *sensitivity.build_blocks(),
    )


@click.command("em-vs-mcmc")
@saved_argument
@argument("posterior", type=shared.PATH, required=False)
@shared.saved_k_option
@option("--folds", type=int, help="For held-out scores; 0 for none.")
@shared.console_options
def em_vs_mcmc(saved: Path, posterior: Path | None, k: int | None, **options: Any) -> None:
    """Set a fit beside a posterior.

    \b
    Examples:
      urnmix em-vs-mcmc three/fit.nc three/posterior.nc
      urnmix em-vs-mcmc themes -k 4
    """
    session = start_session(options)
    with session.open_context():
        fit = load_result(saved, k, "fit")
        idata = load_result(posterior or saved, k, "posterior")
        comparison = um.compare_em_mcmc(
            fit, idata, **session.get_keyword_arguments(um.compare_em_mcmc)
        )
    attribute_names = ["agreement", "weights", "methods", "overconfident", "consensus"]
    session.print_result(
        {name: getattr(comparison, name) for name in attribute_names}, *comparison.build_blocks()
    )


@click.command()
@argument("saved", type=shared.PATH, nargs=-1, required=True)
@option("--loo", is_flag=True, help="Rank posteriors by LOO, instead of comparing partitions.")
@option("--labels", nargs=2, metavar="FILE COL", help="Add outside labels, matched by id.")
@shared.saved_k_option
@shared.console_options
def compare(
    saved: tuple[Path, ...],
    loo: bool,
    labels: tuple[str, str] | None,
    k: int | None,
    **options: Any,
) -> None:
    """Compare the partitions, or the LOO, of saved results.

    \b
    Examples:
      urnmix compare three/fit.nc kmeans/fit.nc --labels votes.csv party
      urnmix compare plain/posterior.nc bursty/posterior.nc --loo
    """
    from urnmix.results.naming import as_cluster_result

    session = start_session(options)
    with session.open_context():
        if loo and labels:
            raise InvalidArgumentError(
                "--labels would have no effect: --loo does not compare partitions."
            )
        if loo:
            table = um.compare_models(
                {str(path): load_result(path, k, "posterior") for path in saved}
            )
            return session.print_result({"table": table}, table)
        partitions: dict[str, Any] = {
            str(path): as_cluster_result(load_result(path, k), k) for path in saved
        }
        if labels:
            id_column = next(iter(partitions.values())).model_frame.encoder.schema.get_column("id")
            partitions[labels[1]] = _read_labels(labels[0], labels[1], id_column)
        comparison = um.compare_partitions(partitions)
        session.print_result(
            {"names": list(partitions), "ari": comparison.ari.values, "nmi": comparison.nmi.values},
            *comparison.build_blocks(),
        )


def _read_labels(path: str, label_column: str, id_column: str | None) -> Any:
    """Read a column of labels, indexed by the result's ``id_column`` if the file has it."""
    data = um.read(path, columns=[label_column], not_missing=[-1, 99], case_sensitive=False)
    labels = data.to_frame().iloc[:, 0]
    if id_column in data.other:
        return labels.set_axis(data.other[id_column])
    if id_column and data.schema.get_column("id"):
        return labels
    return labels.to_numpy()


@click.command("export-tasks")
@saved_argument
@optional_source_argument
@option("--out", type=shared.PATH, required=True, help="The folder for the sheets.")
@shared.saved_k_option
@option("--per-cluster", type=int, help="Tasks of each kind; 5 by default.")
@option("--seed", type=int)
@shared.overwrite_option
@shared.console_options
@shared.file_format_options
def export_tasks(saved: Path, source: Path | None, **options: Any) -> None:
    """Write blind sheets on which people judge the clusters.

    \b
    Example:
      urnmix export-tasks themes releases/ -k 5 --out sheets
    """
    session = start_session(options)
    result = load_result(saved)
    key_path = um.export_tasks(
        result,
        read_training_data(session, result, source),
        session.output_directory,
        **session.get_keyword_arguments(um.export_tasks),
    )
    session.print_result({"key": str(key_path)}, f"Keep the key to yourself: {key_path}")


@click.command("score-tasks")
@argument("sheets", type=shared.PATH, nargs=-1, required=True)
@option("--key", type=shared.PATH, required=True, help="The file that export-tasks kept apart.")
@option("--encoding", metavar="NAME", help="If not UTF-8, UTF-16 or cp1252.")
@shared.console_options
def score_tasks(sheets: tuple[Path, ...], key: Path, **options: Any) -> None:
    """Score filled-in sheets.

    \b
    Example:
      urnmix score-tasks sheets --key sheets-key.csv
    """
    session = start_session(options)
    scores = um.score_tasks(sheets, key, **session.get_keyword_arguments(um.score_tasks))
    session.print_result(
        {"intrusion": scores.intrusion, "pairs": scores.pairs}, *scores.build_blocks()
    )
