"""Commands that fit models to a data file."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click import argument, option

import urnmix as um
from urnmix.cli import options as shared

if TYPE_CHECKING:
    from urnmix.cli.session import Session
    from urnmix.io.shards import Shards
    from urnmix.results.mixture_fit import ShardedFit
    from urnmix.results.sweep import Sweep
    from urnmix.specifications.model_frame import ModelFrame
    from urnmix.utils.formatting import Block

_TABLE_FILES = ("memberships.csv", "components.csv")
_source_argument = argument("source", type=shared.PATH)
_k_option = option(
    "-k",
    "--k",
    type=shared.parse_k_or_names,
    metavar="K",
    required=True,
    help="The number of clusters, or their names, as ill,well.",
)


def start_session(options: dict[str, Any]) -> Session:
    """Return a new `Session`. Its module is slow to import, so it is imported only here."""
    from urnmix.cli.session import Session

    return Session(options)


def summarize_recommendation(sweep: Sweep) -> dict[str, Any]:
    """Return the --json entries for a sweep's recommendation."""
    recommendation = {
        name: getattr(sweep.recommendation, name)
        for name in ("situation", "criterion", "coarser", "finer")
    }
    return {
        "best_k": sweep.best_k,
        **recommendation,
        "confidence": sweep.confidence,
        "verdict": sweep.verdict,
    }


def _save_and_print_result(
    session: Session,
    result: Any,
    model_frame: ModelFrame,
    summary: dict[str, Any],
    blocks: list[Block],
) -> None:
    """Save a fit or a posterior, and only then compute its covariate effects and print it."""
    if session.output_directory is not None:
        from urnmix.results.naming import as_cluster_result

        clustering = as_cluster_result(result)
        session.save_result(result)
        session.write_tables(
            memberships=clustering.tabulate_memberships(),
            components=clustering.tabulate_components(),
        )
        if "paths" in summary:
            session.write_tables(paths=result.tabulate_paths(model_frame))
    if model_frame.encoder.covariates:
        try:
            effects = um.covariate_effects(result)
            blocks = blocks + effects.build_blocks()
            summary = summary | {"coefficients": effects.table}
        except um.DataError as error:
            blocks = [*blocks, str(error)]
    metadata = {
        "model": type(model_frame.model).__name__,
        "k": model_frame.model.k,
        "n_rows": len(model_frame.ids),
        "n_features": len(model_frame.encoder.features),
        "concentration": getattr(model_frame.model, "concentration", None),
    }
    session.print_result(metadata | summary | {"ids": model_frame.ids}, *blocks)


def _save_and_print_sharded_fit(session: Session, sharded_fit: ShardedFit, shards: Shards) -> None:
    if session.output_directory is not None:
        from urnmix.results.naming import as_cluster_result

        session.save_result(sharded_fit)
        session.write_tables(
            components=as_cluster_result(sharded_fit.on_sample).tabulate_components()
        )
        um.write_memberships(
            sharded_fit,
            shards,
            session.output_directory / "memberships",
            **session.get_keyword_arguments(um.write_memberships),
        )
    summary = {
        name: getattr(sharded_fit, name)
        for name in ("log_likelihood", "converged", "seed", "weights")
    }
    session.print_result(
        {"n_rows": sharded_fit.n_observations, "n_features": len(sharded_fit.features)} | summary,
        *sharded_fit.build_blocks(),
    )


@click.command()
@_source_argument
@_k_option
@shared.model_options
@option("--estimate", type=click.Choice(["map", "map-simplex", "ml"]), help="map by default.")
@shared.effort_option
@option("--restarts", type=int, help="Independent runs, in place of the effort's.")
@shared.output_options
@shared.data_options
def fit(source: Path, k: int, **options: Any) -> None:
    """Fit K clusters by EM.

    \b
    Examples:
      urnmix fit symptoms.xlsx -k 3 --exclude age --out three
      urnmix fit releases.csv -k 6 --text body --id id --seed 1
      urnmix fit taxa.tsv -k 4 --transpose --model dirichlet-multinomial
    """
    session = start_session(options)
    with session.open_context("fit.nc", "paths.csv", *_TABLE_FILES):
        session.supports_shards = "scheduler" in session.options
        data = session.read_data(source)
        result: Any = um.fit_em(
            session.build_model(data, k), data, **session.get_keyword_arguments(um.fit_em)
        )
        if not isinstance(data, um.Dataset):
            return _save_and_print_sharded_fit(session, result, data)
        attribute_names = [
            "log_likelihood",
            "log_posterior",
            "converged",
            "identified",
            "effective_k",
        ]
        attribute_names += ["seed", "weights", "labels", "bic"]
        summary = {name: getattr(result, name, None) for name in attribute_names if session.as_json}
        if hasattr(type(result), "paths"):
            summary |= {"transitions": result.transitions, "paths": result.paths}
        _save_and_print_result(session, result, result.model_frame, summary, result.build_blocks())


@click.command()
@_source_argument
@_k_option
@shared.model_options
@option(
    "--sampler",
    type=click.Choice(["auto", "nuts", "blocked", "gibbs", "tempered"]),
    help="auto by default.",
)
@option("--complete", is_flag=True, help="Add the prior and predictive groups, for ArviZ.")
@shared.chain_options
@shared.effort_option
@shared.output_options
@shared.data_options
def sample(source: Path, k: int, **options: Any) -> None:
    """Sample the posterior of K clusters.

    \b
    Example:
      urnmix sample answers.csv -k 3 --seed 1 --out three
    """
    from urnmix.results.posterior import load_model_frame

    session = start_session(options)
    with session.open_context("posterior.nc", *_TABLE_FILES):
        data = session.read_data(source)
        posterior = um.sample(
            session.build_model(data, k), data, **session.get_keyword_arguments(um.sample)
        )
        diagnosis = um.diagnose(posterior)
        summary = {name: posterior.attrs[name] for name in ("sampler", "seed")} | {
            "trusted": diagnosis.trusted,
            "diagnostics": diagnosis.convergence._asdict(),
            "weights": diagnosis.clusters["weight"].to_numpy(),
            "labels": posterior["memberships"]["probability"].values.argmax(1),
        }
        _save_and_print_result(
            session, posterior, load_model_frame(posterior), summary, diagnosis.build_blocks()
        )


@click.command("choose-k")
@_source_argument
@shared.k_range_option
@shared.model_options
@option(
    "--sampler",
    type=click.Choice(["auto", "nuts", "blocked", "gibbs", "tempered", "none"]),
    help="none cross-validates EM instead.",
)
@shared.chain_options
@shared.effort_option
@option("--bootstrap", type=int, help="Refits for stability, at each K.")
@option("--folds", type=int, help="Add K-fold scores.")
@option("--lrt", type=int, metavar="REPLICATES", help="Add a bootstrap likelihood-ratio test.")
@shared.report_options
@shared.output_options
@shared.data_options
def choose_k(source: Path, ks: list[int] | None, **options: Any) -> None:
    """Compare numbers of clusters, and recommend one.

    With --out it also writes report.html, and the same command resumes a run that was stopped.

    \b
    Example:
      urnmix choose-k releases/ --seed 1 --out themes
    """
    from urnmix.model_selection.checkpoint import remove_checkpoint
    from urnmix.results.group_confounding import report_confounded_clusters
    from urnmix.results.naming import as_cluster_result

    session = start_session(options)
    if session.output_directory is None:
        report_option_names = shared.list_option_names(shared.report_options)
        session.reject_options(report_option_names, "a report is written only with --out.")
    if options["sampler"] == "none":
        session.reject_options(["draws", "tune", "chains"], "--sampler none takes no draws.")
    with session.open_context("sweep.nc", "k.csv", "report.html", *_TABLE_FILES):
        data = session.read_data(source)
        checkpoint_directory = session.output_directory and session.output_directory / "unfinished"
        sweep = um.compare_k(
            session.build_model(data, 1),
            data,
            ks,
            checkpoint=checkpoint_directory,
            **session.get_keyword_arguments(um.compare_k),
        )
        blocks = [
            *sweep.build_blocks(),
            *report_confounded_clusters(as_cluster_result(sweep), data),
        ]
        if session.output_directory is not None:
            clustering = as_cluster_result(sweep)
            blocks.append(f"memberships.csv and components.csv are for K={len(clustering.names)}.")
            session.save_result(sweep)
            session.write_report(sweep, data, session.output_directory / "report.html")
            session.write_tables(
                k=sweep.table.reset_index(),
                memberships=clustering.tabulate_memberships(),
                components=clustering.tabulate_components(),
            )
            remove_checkpoint(checkpoint_directory)
        summary = {
            "n_rows": len(data),
            "n_features": len(data.features),
            "seed": sweep.settings["seed"],
        }
        session.print_result(
            summary | summarize_recommendation(sweep) | {"table": sweep.table},
            *blocks,
        )


@click.command("posterior-k")
@_source_argument
@option("--max-k", type=int, help="20 by default.")
@option(
    "--prior",
    type=lambda text: [float(part) for part in text.split(",")],
    metavar="MASSES",
    help="For K=1,2,…; uniform by default.",
)
@option("--dirichlet-process", type=float, metavar="ALPHA", help="Use this prior on the partition.")
@shared.model_options
@shared.chain_options
@shared.output_options
@shared.data_options
def posterior_k(source: Path, **options: Any) -> None:
    """Give the probability of each number of clusters.

    \b
    Example:
      urnmix posterior-k answers.csv --max-k 10
    """
    max_k = options["max_k"] or None
    if max_k is None and options["prior"]:
        max_k = len(options["prior"])
    session = start_session(options | {"max_k": max_k})
    with session.open_context("posterior-k.nc", "posterior-k.csv"):
        data = session.read_data(source)
        result = um.posterior_k(
            session.build_model(data, 1), data, **session.get_keyword_arguments(um.posterior_k)
        )
        if session.output_directory is not None:
            session.save_result(result)
            session.write_tables(**{"posterior-k": result.table.reset_index()})
        session.print_result(
            {"mode": result.mode, "r_hat": result.r_hat, "table": result.table},
            *result.build_blocks(),
        )


@click.command("compare-completion")
@_source_argument
@_k_option
@option("--folds", type=int, help="5 by default.")
@option("--seed", type=int)
@shared.effort_option
@shared.console_options
@shared.data_options
def compare_completion(source: Path, k: int, **options: Any) -> None:
    """Ask whether documents need more than one topic each.

    \b
    Example:
      urnmix compare-completion releases/ -k 10
    """
    session = start_session(options)
    models = [um.MultinomialMixture(k), um.DirichletMultinomialMixture(k), um.LDA(k)]
    with session.open_context():
        table = um.compare_completion(
            models,
            session.read_data(source),
            **session.get_keyword_arguments(um.compare_completion),
        )
    session.print_result({"table": table}, table)


@click.command()
@option(
    "--out", type=shared.PATH, help="The folder for plots and the report; a new one by default."
)
@shared.overwrite_option
@shared.console_options
def demo(**options: Any) -> None:
    """Run the whole analysis on simulated data and on handwritten digits."""
    from urnmix.cli.demo import OUTPUT_FILES, run_demo

    directory = options["out"] or _choose_demo_directory(options["overwrite"])
    session = start_session(options | {"out": directory})
    with session.open_context(*OUTPUT_FILES):
        session.print_result(run_demo(session))


def _choose_demo_directory(overwrite: bool) -> Path:
    """Return urnmix-demo, or without ``overwrite`` the first unused name: urnmix-demo-2, ..."""
    directory = Path("urnmix-demo")
    suffix = 1
    while not overwrite and directory.exists():
        suffix += 1
        directory = Path(f"urnmix-demo-{suffix}")
    return directory
