"""Commands that read, apply and edit a saved result."""

from pathlib import Path
from typing import Any

import click
from click import argument, option

import urnmix as um
from urnmix.cli import options as shared
from urnmix.cli.fit_commands import start_session, summarize_recommendation
from urnmix.cli.loading import (
    load_result,
    optional_source_argument,
    read_training_data,
    saved_argument,
)
from urnmix.errors import InvalidArgumentError


@click.command()
@saved_argument
@argument("source", type=shared.PATH)
@shared.saved_k_option
@shared.output_options
@shared.file_format_options
def predict(saved: Path, source: Path, k: int | None, **options: Any) -> None:
    """Assign new rows to a saved fit's clusters.

    The new rows are prepared exactly as the training data was.

    \b
    Example:
      urnmix predict three/fit.nc new-answers.csv --out assigned
    """
    from urnmix.results.predictions import build_prediction_blocks

    session = start_session(options)
    with session.open_context("predictions.csv", "paths.csv"):
        fit = load_result(saved, k, "fit")
        data = session.read_data(source, like=fit)
        model_frame = fit.model_frame.encode_new_rows(data)
        probabilities = fit.fitted_model.predict_proba(model_frame)
        scores = fit.score_encoded_rows(model_frame)
        table = fit.tabulate_predictions(model_frame, probabilities, data)
        table.insert(2 + fit.k, "score", scores)
        if session.output_directory is not None:
            session.write_tables(predictions=table)
        summary = {"n_rows": len(table), "ids": model_frame.ids, "labels": probabilities.argmax(1)}
        if isinstance(fit.model, um.HMM):
            summary["paths"] = fit.fitted_model.decode_paths(model_frame)
            if session.output_directory is not None:
                session.write_tables(paths=fit.tabulate_paths(model_frame))
        summary |= {"names": table["cluster"].tolist()} | table.filter(["fits"]).to_dict("list")
        summary |= {"probabilities": probabilities, "scores": scores}
        blocks = list(build_prediction_blocks(table))
        if len(table) > 20:
            blocks.append("--out or --json gives them all.")
        session.print_result(summary, *blocks)


@click.command()
@saved_argument
@optional_source_argument
@option(
    "--out", "-o", "page", type=shared.PATH, default="report.html", help="report.html by default."
)
@shared.k_range_option
@shared.report_options
@shared.overwrite_option
@shared.console_options
@shared.model_options
@shared.effort_option
@shared.data_options
def report(
    saved: Path, source: Path | None, page: Path, ks: list[int] | None, **options: Any
) -> None:
    """Write an HTML report, from a saved result or straight from data.

    \b
    Examples:
      urnmix report releases/
      urnmix report three/fit.nc answers.csv -o three.html
    """
    from urnmix.cli.output_directory import RESULT_FILES
    from urnmix.utils.atomic_write import require_writable

    session = start_session(options | {"ks": ks})
    blocks = []
    summary = {}
    if page.is_dir() or not page.suffix:
        page = page / "report.html"
    require_writable([page], session.overwrite)
    with session.open_context():
        if (
            source
            or saved.suffix.lower() == ".nc"
            or any((saved / name).exists() for name in RESULT_FILES)
        ):
            fitting_options = shared.list_option_names(
                shared.k_range_option,
                shared.model_options,
                shared.effort_option,
                shared.data_options,
            )
            file_options = shared.list_option_names(shared.file_format_options)
            session.reject_options(
                [name for name in fitting_options if name not in file_options],
                f"the columns and the model were fixed when {saved} was fitted. Fit again with "
                "it. To keep documents and ids out of the report, pass --no-documents.",
            )
            result = load_result(saved)
            data = read_training_data(session, result, source)
        else:
            data = session.read_data(saved)
            result = um.compare_k(
                session.build_model(data, 1),
                data,
                ks,
                **session.get_keyword_arguments(um.compare_k),
            )
            blocks = result.build_blocks()
            summary = summarize_recommendation(result)
        session.write_report(result, data, page)
        session.print_result({"report": str(page)} | summary, *blocks, f"Wrote {page}")


@click.command()
@saved_argument
@optional_source_argument
@shared.saved_k_option
@option("--top", type=int, help="Features for each cluster.")
@option("--by", metavar="COL", help="Cross-tabulate the clusters with this column.")
@shared.output_options
@shared.file_format_options
def describe(saved: Path, source: Path | None, by: str | None, **options: Any) -> None:
    """Show each cluster's features and rows.

    With --out it writes clusters.csv, a table for a paper, whose support may take some refits.

    \b
    Example:
      urnmix describe themes releases.csv -k 5 --by party
    """
    from urnmix.postestimation.description_result import as_crosstab

    session = start_session(options)
    result = load_result(saved, options["k"])
    with session.open_context("clusters.csv", "wording.csv"):
        data = read_training_data(session, result, source)
        description = um.describe(result, data, **session.get_keyword_arguments(um.describe))
        prevalence = um.prevalence(result, data, by=by, k=options["k"]) if by else None
        if session.output_directory is not None:
            tables = {"clusters": description.table}
            if len(description.wording):
                tables["wording"] = description.wording
            session.write_tables(**tables)
    summary = {
        name: getattr(description, name) for name in ("clusters", "features", "rows", "wording")
    }
    blocks = description.build_blocks()
    if prevalence is not None:
        if session.as_json:
            summary["crosstab"] = as_crosstab(prevalence)
        blocks = [*blocks, *prevalence.build_blocks()]
    session.print_result(summary, *blocks)


@click.command()
@saved_argument
@argument("merges", nargs=-1, required=True)
@option("--out", "target", type=shared.PATH, required=True, help="The file to write.")
@shared.saved_k_option
@shared.overwrite_option
def merge(
    saved: Path, merges: tuple[str, ...], target: Path, k: int | None, overwrite: bool
) -> None:
    """Join clusters of a saved fit, given by the names or numbers that it shows.

    \b
    Example:
      urnmix merge themes Immigration=3,7 Health=2,5 --out merged.nc
    """
    merged_fit = um.merge_clusters(
        load_result(saved, k, "fit"), None, shared.parse_named_lists(merges)
    )
    um.save(merged_fit, target, overwrite=overwrite)
    start_session({}).print_result({}, *merged_fit.build_blocks())


@click.command()
@saved_argument
@argument("names", nargs=-1)
@option("--from", "exported", type=shared.PATH, help="The names.json that a report exported.")
@option("--out", "target", type=shared.PATH, required=True, help="The file to write.")
@shared.overwrite_option
def name(
    saved: Path, names: tuple[str, ...], exported: Path | None, target: Path, overwrite: bool
) -> None:
    """Name the clusters of a saved result, in order.

    \b
    Examples:
      urnmix name three/fit.nc Earmarks Budget Immigration --out named.nc
      urnmix name themes --from names.json --out named.nc
    """
    from urnmix.report.names import apply_exported_names

    if bool(names) == bool(exported):
        raise InvalidArgumentError(
            "Give either a name for each cluster, or --from with a report's names.json."
        )
    result = load_result(saved)
    named_result = (
        apply_exported_names(exported, result) if exported else um.name_clusters(result, names)
    )
    um.save(named_result, target, overwrite=overwrite)
    start_session({}).print_result({}, f"Wrote {target}")


@click.command("export-model")
@saved_argument
@option("--out", "target", type=shared.PATH, required=True, help="The file to write.")
@shared.saved_k_option
@shared.overwrite_option
def export_model(saved: Path, target: Path, k: int | None, overwrite: bool) -> None:
    """Write a model that predicts, and holds nothing about single rows.

    \b
    Example:
      urnmix export-model themes -k 5 --out model.nc
    """
    from urnmix.results.sweep import Sweep

    result = load_result(saved, k)
    if isinstance(result, Sweep) and k is not None:
        result = load_result(saved, k, "fit")
    um.save(result, target, overwrite=overwrite, include_data=False)
    start_session({}).print_result({}, f"Wrote {target}")
