"""Export and scoring of blinded tasks for human evaluation of the clusters.

Word intrusion follows Chang et al. (2009), and document pairs follow Grimmer and King (2011).
"""

import math
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from urnmix.data.cells import format_cell, normalize_text, parse_cell
from urnmix.data.dataset import Dataset, find_column
from urnmix.diagnostics.task_scores import TaskScores
from urnmix.errors import InvalidArgumentError, InvalidDataError, format_names, validate_integer
from urnmix.io.delimited import find_table, iter_delimited_rows
from urnmix.io.files import File, FileLayout
from urnmix.io.workbooks import read_sheet_rows
from urnmix.postestimation.description_result import format_row_text, truncate_text
from urnmix.results.cluster_result import ClusterResult
from urnmix.results.feature_scores import compute_frex
from urnmix.results.naming import as_cluster_result
from urnmix.utils.atomic_write import escape_formula, format_csv, require_writable, write_text
from urnmix.utils.intervals import get_interval_quantiles

_LETTERS = "ABCDEF"
_ANSWER_COLUMNS = {"W": "intruder (A-F)", "P": "related (1 not, 2 loosely, 3 closely)"}


def export_tasks(
    result: Any,
    data: Any,
    folder: str | os.PathLike[str],
    *,
    k: int | None = None,
    per_cluster: int = 5,
    seed: int = 0,
    overwrite: bool = False,
) -> Path:
    """Write task sheets for human raters, and return the path of the answer key.

    Parameters
    ----------
    result
        A fit, a posterior or a sweep.
    data
        The data that ``result`` was fitted to, which supplies the text of the document pairs.
    folder : path
        The output directory for word_intrusion.csv and document_pairs.csv. It can be given to
        raters, because the answer key is written outside it, to ``<folder>-key.csv``.
    k : int, optional
        The number of clusters to use from a sweep.
    per_cluster : int
        For each cluster, the number of intrusion tasks, of pairs within the cluster, and of pairs
        with another cluster.
    seed : int
        The seed for sampling and shuffling the tasks.
    overwrite : bool
        Whether to replace existing files.

    Returns
    -------
    Path
        The answer key, for `score_tasks`.

    References
    ----------
    Chang, Boyd-Graber, Gerrish, Wang and Blei (2009), Reading tea leaves: how humans interpret
    topic models.

    Examples
    --------
    >>> texts = ["tax budget debt deficit bank loan", "river park tree lake trail forest"] * 10
    >>> fit = um.fit_em(um.MultinomialMixture(2), texts, seed=1)
    >>> um.export_tasks(fit, texts, "sheets").name
    'sheets-key.csv'
    """
    clustering = as_cluster_result(result, k)
    rng = np.random.default_rng(seed)
    task_count = validate_integer("per_cluster", per_cluster)
    clusters = np.flatnonzero(np.bincount(clustering.labels) > 1)
    if len(clusters) < 2 or clustering.components.shape[1] < 12:
        raise InvalidDataError(
            "These tasks need two clusters of two rows or more, and twelve features."
        )
    output_directory = Path(os.path.abspath(folder))
    paths = [
        output_directory / "word_intrusion.csv",
        output_directory / "document_pairs.csv",
        Path(f"{output_directory}-key.csv"),
    ]
    require_writable(paths, overwrite)
    tasks_by_prefix = {
        "W": _build_intrusion_tasks(clustering, clusters, task_count, rng),
        "P": _build_pair_tasks(
            clustering, clustering.match_dataset(data), clusters, task_count, rng
        ),
    }
    batch_id = rng.integers(16**4) ^ int(clustering.model_frame.fingerprint[:4], 16) ^ len(clusters)
    key_tables = []
    for path, (prefix, tasks) in zip(paths, tasks_by_prefix.items()):
        table = pd.DataFrame(tasks).sample(frac=1, random_state=rng)
        task_ids = [f"{prefix}{batch_id:04x}-{index + 1}" for index in range(len(table))]
        table.insert(0, "task", task_ids)
        key_tables.append(table.filter(["task", "cluster", "truth", *_LETTERS]))
        sheet = table.drop(columns=["cluster", "truth"]).assign(**{_ANSWER_COLUMNS[prefix]: ""})
        write_text(format_csv(sheet), path, overwrite)
    write_text(format_csv(pd.concat(key_tables)), paths[2], overwrite)
    return paths[2]


def _build_intrusion_tasks(
    clustering: ClusterResult, clusters: np.ndarray, task_count: int, rng: np.random.Generator
) -> list[dict]:
    """Return tasks of five top words of a cluster and an intruder.

    The intruder is a top word of another cluster that is rare in this one.
    """
    names = np.array(clustering.model_frame.encoder.display_names, object)
    tasks = []
    top_word_count = int(np.clip(len(names) // len(clusters), 5, 10))
    top_words = np.argsort(-compute_frex(clustering.components), 1, kind="stable")[
        :, :top_word_count
    ]
    for cluster in np.repeat(clusters, task_count):
        candidates = np.setdiff1d(top_words[clusters], top_words[cluster])
        if not len(candidates):
            candidates = np.setdiff1d(np.arange(len(names)), top_words[cluster])
        order = np.argsort(clustering.components[cluster, candidates])
        rare_candidates = candidates[order][: math.ceil(len(candidates) / 2)]
        words = list(rng.choice(top_words[cluster], 5, replace=False))
        intruder_index = int(rng.integers(6))
        words.insert(intruder_index, rng.choice(rare_candidates))
        tasks.append(
            {
                "cluster": clustering.names[cluster],
                "truth": _LETTERS[intruder_index],
                **dict(zip(_LETTERS, names[words])),
            }
        )
    return tasks


def _build_pair_tasks(
    clustering: ClusterResult,
    dataset: Dataset | None,
    clusters: np.ndarray,
    task_count: int,
    rng: np.random.Generator,
) -> list[dict]:
    """Return ``task_count`` within-cluster and between-cluster pairs of rows for each cluster."""
    tasks = []
    for cluster in np.repeat(clusters, task_count):
        member_rows = np.flatnonzero(clustering.labels == cluster)
        other_rows = np.flatnonzero(clustering.labels != cluster)
        within_pair = rng.choice(member_rows, 2, replace=False)
        between_pair = [rng.choice(member_rows), rng.choice(other_rows)]
        for truth, rows in [("within", within_pair), ("between", rng.permutation(between_pair))]:
            first, second = (
                truncate_text(format_row_text(clustering, dataset, row), 2000) for row in rows
            )
            tasks.append(
                {
                    "cluster": clustering.names[cluster],
                    "truth": truth,
                    "first": first,
                    "second": second,
                }
            )
    return tasks


def _read_sheet(path: str | os.PathLike[str], encoding: str | None) -> pd.DataFrame:
    """Return the non-empty rows of a task sheet or an answer key, as strings."""
    path = Path(path)
    file = File(path, FileLayout(encoding=encoding))
    rows = read_sheet_rows(file) if file.format == "xlsx" else iter_delimited_rows(file)
    grid = [list(row) for row in rows]
    header_number = next(
        (
            row_number
            for row_number, row in enumerate(grid, 1)
            if "task" in [normalize_text(str(cell)) for cell in row]
        ),
        None,
    )
    if header_number is None:
        raise InvalidDataError(
            f"{path.name} has no column 'task'. Is it a sheet from export_tasks?"
        )
    # A row with no answer may have fewer cells than the header.
    grid = [row + [""] * (len(grid[header_number - 1]) - len(row)) if row else row for row in grid]
    table = find_table(grid, replace(file, layout=FileLayout(header=header_number)))
    frame = pd.DataFrame(
        {name: column.to_series().map(format_cell) for name, column in table.columns.items()}
    )
    frame = frame[(frame != "").any(axis=1)]
    return frame.rename(columns={find_column(list(frame.columns), "task"): "task"})


def _iter_sheet_paths(paths: list[Path]) -> Iterator[Path]:
    """Yield ``paths``, with each directory replaced by the CSV and Excel files in it."""
    for path in paths:
        if path.is_dir():
            yield from sorted(path.glob("*.[cx]*"))
        else:
            yield path


def score_tasks(sheets: Any, key: Any, *, encoding: str | None = None) -> TaskScores:
    """Score completed task sheets against their answer key, skipping blank answers.

    Parameters
    ----------
    sheets : path or list of paths
        Completed sheets from `export_tasks`, or directories that contain them.
    key : path
        The answer key that `export_tasks` returned.
    encoding : str, optional
        The text encoding of the sheets.

    Returns
    -------
    TaskScores

    Examples
    --------
    >>> texts = ["tax budget debt deficit bank loan", "river park tree lake trail forest"] * 10
    >>> fit = um.fit_em(um.MultinomialMixture(2), texts, seed=1)
    >>> key = um.export_tasks(fit, texts, "sheets")
    >>> import pandas as pd
    >>> sheet = pd.read_csv("sheets/document_pairs.csv")
    >>> sheet.assign(**{sheet.columns[-1]: 2}).to_csv("rated.csv", index=False)  # a rater's answers
    >>> scores = um.score_tasks("rated.csv", key)
    """
    answer_key = _read_sheet(key, None).set_index("task")
    answers = []
    if "truth" not in answer_key:
        raise InvalidArgumentError(f"{key} is not a key. Pass the file that ends in -key.csv.")
    paths = [Path(sheets)] if isinstance(sheets, str | os.PathLike) else list(map(Path, sheets))
    for path in _iter_sheet_paths(paths):
        sheet = _read_sheet(path, encoding)
        answer_column = next(
            (name for name in sheet if normalize_text(name).startswith(("intruder", "related"))),
            None,
        )
        if answer_column is None:
            raise InvalidDataError(
                f"{path.name} has no answer column. Expected one of: "
                f"{format_names(_ANSWER_COLUMNS.values())}."
            )
        for task, answer in zip(sheet["task"].str.strip(), sheet[answer_column].str.strip()):
            if not answer:
                continue
            if task not in answer_key.index:
                raise InvalidDataError(
                    f"Task {task!r} of {path.name} is not in this key. Use the key that was "
                    "exported with the sheets."
                )
            key_row = answer_key.loc[task]
            score = _score_answer(task, answer, key_row, path)
            answers.append((task, key_row["cluster"], key_row["truth"], score))
    if not answers:
        raise InvalidDataError("The sheets hold no answers yet.")
    table = pd.DataFrame(answers, columns=["task", "cluster", "truth", "value"])
    is_pair_task = table["truth"].isin(["within", "between"])
    return TaskScores(_score_intrusions(table[~is_pair_task]), _score_pairs(table[is_pair_task]))


def _score_answer(task: str, answer: str, key_row: pd.Series, path: Path) -> float:
    """Return the rating of a pair task; for an intrusion task, 1 if correct and otherwise 0."""
    if key_row["truth"] in ("within", "between"):
        if parse_cell(answer) not in (1, 2, 3):
            raise InvalidDataError(
                f"{path.name}, task {task}: the rating {answer!r} is not 1, 2 or 3."
            )
        return float(parse_cell(answer))
    choices = {normalize_text(key_row[letter]): letter for letter in _LETTERS}
    choices |= {normalize_text(letter): letter for letter in _LETTERS}
    choice = choices.get(normalize_text(escape_formula(answer)))
    if choice is None:
        raise InvalidDataError(
            f"{path.name}, task {task}: {answer!r} is neither a letter A-F nor one of the words."
        )
    return float(choice == key_row["truth"])


def _estimate_rater_correlation(table: pd.DataFrame) -> float:
    """Return the intraclass correlation of answers to one task; 1 if no answer differs."""
    by_task = table.groupby("task")["value"]
    within_df = len(table) - by_task.ngroups
    if not within_df or table["value"].nunique() < 2:
        return 1.0
    within_variance = (by_task.var(ddof=0) * by_task.size()).sum() / within_df
    return float(np.clip(1 - within_variance / table["value"].var(), 0, 1))


def _score_intrusions(table: pd.DataFrame) -> pd.DataFrame:
    groups = pd.concat([table.sort_values("cluster"), table.assign(cluster="(all)")])
    scores = groups.groupby("cluster", sort=False)["value"].agg(answers="size", share="mean")
    # Raters of one task are correlated, which reduces the effective number of answers.
    task_sizes = groups.groupby(["cluster", "task"], sort=False).size()
    pair_counts = (task_sizes * (task_sizes - 1)).groupby("cluster", sort=False).sum()
    design_effects = 1 + _estimate_rater_correlation(table) * pair_counts / scores["answers"]
    effective_sizes = (scores["answers"] / design_effects).reindex(scores.index)
    correct_counts = effective_sizes * scores["share"]
    low, high = (
        stats.beta.ppf(quantile, correct_counts + 0.5, effective_sizes - correct_counts + 0.5)
        for quantile in get_interval_quantiles()
    )
    return scores.assign(
        low=np.minimum(low, scores["share"]), high=np.maximum(high, scores["share"])
    )


def _score_pairs(table: pd.DataFrame) -> pd.DataFrame:
    task_means = table.groupby(["truth", "task"])["value"].mean().groupby("truth")
    scores = task_means.agg(answers="size", mean="mean", error="sem")[::-1]
    scores["degrees_of_freedom"] = scores["answers"] - 1.0
    scores["answers"] = table.groupby("truth").size()
    if len(scores) == 2:
        variance = (scores["error"] ** 2).sum(skipna=False)
        welch_df = variance**2 / max(
            (scores["error"] ** 4 / scores["degrees_of_freedom"]).sum(), 1e-300
        )
        difference = scores.loc["within", "mean"] - scores.loc["between", "mean"]
        scores.loc["difference"] = [len(table), difference, np.sqrt(variance), max(welch_df, 1)]
    half_width = (
        stats.t.ppf(get_interval_quantiles()[1], scores["degrees_of_freedom"]) * scores["error"]
    )
    scores = scores.assign(low=scores["mean"] - half_width, high=scores["mean"] + half_width)
    scores = scores.drop(columns=["error", "degrees_of_freedom"])
    return scores.astype({"answers": int}).rename_axis("pairs")
