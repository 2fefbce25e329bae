"""`Description`, and the construction of its tables of clusters, features and example rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import logit

from urnmix.data.cells import normalize_text
from urnmix.data.covariates import is_column_names
from urnmix.data.dataset import Dataset, find_column
from urnmix.data.roles import as_names
from urnmix.errors import InvalidArgumentError
from urnmix.inference.sampling_design import SamplingDesign
from urnmix.plots.clusters import plot_profiles, plot_top_words
from urnmix.postestimation.prevalence_result import Prevalence, tabulate_prevalence
from urnmix.postestimation.row_likelihoods import (
    RowLikelihoods,
    as_column,
    build_column_axis,
    get_row_column,
    get_row_design,
)
from urnmix.preprocessing.binning import group_by_value
from urnmix.results import feature_scores
from urnmix.results.cluster_result import ClusterResult, LabelClusterResult, find_cluster
from urnmix.results.feature_scores import find_largest, format_direction
from urnmix.results.group_confounding import tabulate_group_effects
from urnmix.results.input_notes import describe_inputs
from urnmix.utils.formatting import Block, Heading, Printable
from urnmix.utils.intervals import get_interval_quantiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_QUALITY_FEATURE_COUNT = 10  # top features on which coherence and exclusivity are computed
_MAX_QUALITY_DRAWS = 40  # posterior draws for the intervals of coherence and exclusivity
_MAX_DISPLAYED_GROUPS = 20
_MIN_TYPICAL_SUPPORT = 0.8  # rows with lower support rank last among the typical rows
_MIN_RUNNER_UP_MEMBERSHIP = 0.005


@dataclass(frozen=True, repr=False, eq=False)
class Description(Printable):
    """The result of `describe`. Intervals (``low`` to ``high``, 89%) require a posterior.

    Attributes
    ----------
    clusters : DataFrame
        ``weight``, ``rows``, and the ``coherence`` (NPMI) and ``exclusivity`` of the ten most
        probable features. After refits, also ``recurrence``; see `stability`.
    features : DataFrame
        For each ``cluster`` and ``ranking`` ("probable", "separating" or "frex"), the top
        features with their ``probability``, ``log_odds`` against the other clusters, its ``z``,
        and ``frex``.
    rows : DataFrame
        For each ``cluster`` and ``kind`` ("typical", "borderline" or "random"): the ``row``
        number, ``id``, ``membership``, ``runner_up`` and ``text``. After refits, also
        ``support``, and the borderline rows are then those with the lowest support.
    wording : DataFrame
        The group effects that the model adjusted for: for each ``group``, the features whose
        rates most exceed those of its clusters, with that ``factor`` and the feature's ``count``.
    means : DataFrame
        The means of Poisson and normal items, by cluster. The profiles of these items are the
        probabilities of their quartiles.
    """

    clusters: pd.DataFrame
    features: pd.DataFrame
    rows: pd.DataFrame
    profiles: pd.DataFrame  # for item data: the probability of every feature in every cluster
    columns: pd.DataFrame  # the covariates, and the columns in `by`
    memberships: np.ndarray
    divided: bool  # whether the model is mixed-membership, so that memberships are proportions
    frequency: np.ndarray
    notes: list[str] = field(default_factory=list)
    wording: pd.DataFrame = field(default_factory=pd.DataFrame)
    units: np.ndarray | None = None  # each row's sampling unit or group
    survey: np.ndarray | None = None  # each row's survey weight
    means: pd.DataFrame = field(default_factory=pd.DataFrame)
    kept: dict[str, Any] = field(default_factory=dict)  # saved cache of results that need refits
    strata: np.ndarray | None = None
    is_two_sided: bool = False  # see `Separation`
    # These fields contain the rows' ids and other columns, so they are never saved.
    source: tuple[ClusterResult, Dataset | None] | None = field(
        default=None, metadata={"saved": False}
    )
    cautions: Sequence[str] = field(default=(), metadata={"saved": False})

    @property
    def table(self) -> pd.DataFrame:
        """A summary of each cluster: ``name``, ``share``, ``rows``, ``support`` and ``words``.

        ``support`` is as in `stability`. If the result has no refits, the first access runs a few.
        """
        support = self.kept.get("support")
        if support is None and self.source is not None:
            support = _compute_cluster_support(self.source[0])
            self.kept["support"] = support
        words = [
            ", ".join(self.format_separating(name) or self.top(name, "probable"))
            for name in self.clusters.index
        ]
        table = self.clusters.filter(["weight", "weight_low", "weight_high", "rows"])
        table = table.rename(
            columns={"weight": "share", "weight_low": "low", "weight_high": "high"}
        )
        table = table.assign(support=np.nan if support is None else support, words=words)
        return table.reset_index(names="name").rename_axis("cluster")

    def top(self, cluster: str | int, ranking: str = "separating") -> list[str]:
        """Return the names of the top features of ``cluster`` under ``ranking``.

        A binary item can be separating through either a high or a low probability.
        """
        return self._select_features(cluster, ranking)["feature"].tolist()

    def format_separating(self, cluster: str | int) -> list[str]:
        """Return `top`, with "(high)" or "(low)" after each binary item."""
        selected = self._select_features(cluster, "separating")
        if not self.is_two_sided:
            return selected["feature"].tolist()
        return [name + format_direction(z) for name, z in zip(selected["feature"], selected["z"])]

    def _select_features(self, cluster: str | int, ranking: str) -> pd.DataFrame:
        names = list(self.clusters.index)
        name = names[find_cluster(cluster, names)]
        features = self.features
        return features[(features["cluster"] == name) & (features["ranking"] == ranking)]

    def crosstab(self, column: Any) -> pd.DataFrame:
        """Return each cluster's ``rows`` and ``share`` for each value of ``column``.

        The estimates are those of `prevalence`. ``column`` is a column name or one value per row.
        A mixture's saved description has intervals only for the columns that were passed to
        `describe` as ``by``.
        """
        stored_names = map(normalize_text, self.columns)
        is_stored = isinstance(column, str) and normalize_text(column) in stored_names
        cache_key = ""
        if is_stored:
            column = self.columns[find_column(list(self.columns.columns), column)]
            cache_key = f"by {column.name}"
        prevalence = self.kept.get(cache_key) or self._estimate_prevalence(column, is_stored)
        if is_stored and self.source is not None:
            self.kept[cache_key] = prevalence
        table = as_crosstab(prevalence)
        if self.source is None and not self.divided and cache_key not in self.kept:
            table[["low", "high"]] = np.nan  # they would omit the uncertainty about the clusters
        return table

    def _estimate_prevalence(self, column: Any, is_aligned: bool) -> Prevalence:
        """Estimate the prevalence by ``column``, which is in row order if ``is_aligned``."""
        if self.source is not None:
            clustering, dataset = self.source
            if not is_aligned:
                column = get_row_column(clustering, dataset, column)
            axis = build_column_axis(clustering, column)
            return tabulate_prevalence(
                RowLikelihoods.from_clustering(clustering, dataset), [axis], False
            )
        if isinstance(column, str):
            raise InvalidArgumentError(
                f"This description has no column {column!r}. Pass data and by= to describe."
            )
        axis = group_by_value(as_column(column, len(self.frequency)))
        likelihoods = RowLikelihoods.from_memberships(
            list(self.clusters.index),
            self.memberships,
            self.frequency,
            self.divided,
            self.survey,
            SamplingDesign(self.units, self.strata),
        )
        return tabulate_prevalence(likelihoods, [axis], False)

    def build_blocks(self) -> list[Block]:
        """Return the headings, tables and paragraphs of the printed summary."""
        columns = ["weight", "weight_low", "weight_high", "rows", "recurrence"]
        columns += ["coherence", "exclusivity"]
        blocks: list[Block] = [
            Heading("Clusters"),
            self.clusters.filter(columns),
            *self.notes,
            *self.cautions,
        ]
        if self.means.size:
            blocks += [Heading("Means"), self.means.T]
        example_counts = {"typical": 2, "borderline": 1 if "support" in self.rows else 0}
        for name in self.clusters.index:
            blocks += [
                Heading(f"Cluster {name}"),
                "Most probable: " + ", ".join(self.top(name, "probable")),
            ]
            if separating := self.format_separating(name):
                blocks.append("Separating: " + ", ".join(separating))
            for kind, count in example_counts.items():
                examples = self.rows[(self.rows["cluster"] == name) & (self.rows["kind"] == kind)]
                blocks += [_format_example(row) for row in examples.head(count).to_dict("records")]
        if len(self.wording):
            words = self.wording.groupby("group", sort=False)["feature"].agg(", ".join)
            blocks.append(Heading("Each group's own wording, which was divided out"))
            blocks.append(words.head(_MAX_DISPLAYED_GROUPS).to_frame("words"))
            if len(words) > _MAX_DISPLAYED_GROUPS:
                blocks.append(
                    f"These are the first {_MAX_DISPLAYED_GROUPS} of {len(words):,} groups in "
                    ".wording."
                )
        return blocks

    def plot(self) -> Figure:
        """Plot the top words for counts and text, or the item profiles for item data."""
        if len(self.profiles):
            return plot_profiles(self.clusters, self.profiles)
        return plot_top_words(self.clusters, self.features)


def as_crosstab(prevalence: Prevalence) -> pd.DataFrame:
    """Return the table of proportions with the estimated number of ``rows`` in each entry."""
    table = prevalence.table.rename(columns={"estimate": "share"})
    rows = prevalence.cells["rows"].to_numpy().repeat(len(prevalence.names)) * table["share"]
    return table.assign(rows=rows)[["rows", "share", "low", "high"]]


def _compute_cluster_support(clustering: ClusterResult) -> np.ndarray | None:
    """Return the mean support of each cluster's rows, or None if refitting is not possible."""
    clustering = clustering.ensure_refits()
    return clustering.cluster_support if clustering.recurrence else None


def _format_example(row: dict[Any, Any]) -> str:
    uncertainty = ""
    if "support" in row:
        uncertainty = f" (membership {row['membership']:.0%}, support {row['support']:.0%})"
    return (
        f"{row['kind'].capitalize()}, {row['id']}{uncertainty}: {truncate_text(row['text'], 160)}"
    )


def truncate_text(text: str, max_length: int) -> str:
    """Collapse the whitespace in ``text`` and truncate it to ``max_length`` characters."""
    prefix = " ".join(text[: 3 * max_length].split())
    if len(prefix) <= max_length and len(text) <= 3 * max_length:
        return prefix
    return prefix[: max_length - 1] + "…"


def build_description(
    clustering: ClusterResult,
    dataset: Dataset | None,
    by: Any,
    feature_count: int,
    example_count: int,
    seed: int,
    feature_mask: np.ndarray | None = None,
) -> Description:
    """Build the `Description` of ``clustering``.

    Each cluster gets ``feature_count`` features per ranking and ``example_count`` rows per kind.
    Only the features in ``feature_mask`` are ranked.
    """
    if not is_column_names(by) or len(set(as_names(by))) < len(as_names(by)):
        raise InvalidArgumentError(
            "Here by= takes the names of columns. For values, use prevalence(by=)."
        )
    if dataset is None and as_names(by):
        raise InvalidArgumentError("by= names a column of the data. Pass the data too.")
    rng = np.random.default_rng(seed)
    model_frame = clustering.model_frame
    frequency = model_frame.data.frequency
    column_names = [] if dataset is None else [*as_names(by), *dataset.covariates]
    columns = [get_row_column(clustering, dataset, name) for name in column_names]
    survey_weights, design = get_row_design(clustering, dataset)
    draws = clustering.compute_probability_draws(
        int(np.clip(2e7 // clustering.feature_probabilities.size, 40, 1000))
    )
    cluster_table = _build_cluster_table(clustering, draws)
    feature_table = _build_feature_table(clustering, draws, feature_count, feature_mask)
    row_table = _build_row_table(clustering, dataset, example_count, rng)
    if model_frame.encoder.open_vocabulary:
        profile_table = pd.DataFrame()
    else:
        profile_table = _build_profile_table(clustering, draws)
    notes = [*describe_inputs(model_frame)]
    if clustering.has_new_rows:
        notes.append(f"These {len(frequency):,} rows are new: the clusters were fitted to others.")
    return Description(
        clusters=cluster_table,
        features=feature_table,
        rows=row_table,
        profiles=profile_table,
        columns=pd.DataFrame({column.name: column for column in columns}),
        memberships=clustering.memberships,
        divided=not isinstance(clustering, LabelClusterResult),
        frequency=frequency,
        notes=notes,
        wording=tabulate_group_effects(clustering, feature_count),
        units=design.units,
        survey=None if (survey_weights == 1).all() else survey_weights,
        means=_build_mean_table(clustering),
        strata=design.strata,
        is_two_sided=clustering.separation.is_two_sided,
        source=(clustering, dataset),
    )


def _build_mean_table(clustering: ClusterResult) -> pd.DataFrame:
    encoder = clustering.model_frame.encoder
    columns = {
        name: clustering.components[:, encoder.names.index(name)] for name in encoder.numeric
    }
    if clustering.sds is not None:
        sd_names = clustering.model_frame.coords["normal_item"] + " (sd)"
        columns |= dict(zip(sd_names, clustering.sds.T))
    if not columns:
        return pd.DataFrame()
    return pd.DataFrame(columns, pd.Index(clustering.names, name="cluster"))


def _build_cluster_table(clustering: ClusterResult, draws: np.ndarray | None) -> pd.DataFrame:
    frequency = clustering.model_frame.data.frequency
    occurrence_mask = (clustering.occurrences > 0).tocsc()

    @cache
    def compute_coherence(features: tuple[int, ...]) -> float:
        return feature_scores.compute_coherence(occurrence_mask, frequency, np.array(features))

    def compute_quality(components: np.ndarray) -> np.ndarray:
        """Return the coherence and the exclusivity of each cluster, with shape (2, K)."""
        top_features = [np.sort(find_largest(row, _QUALITY_FEATURE_COUNT)) for row in components]
        exclusivities = [
            feature_scores.compute_exclusivity(components[:, features])[cluster].mean()
            for cluster, features in enumerate(top_features)
        ]
        coherences = [compute_coherence(tuple(features)) for features in top_features]
        return np.array([coherences, exclusivities])

    table = {"weight": clustering.weights, "rows": clustering.sizes}
    if clustering.recurrence:
        table["recurrence"] = clustering.recurrence.by_cluster
    table["coherence"], table["exclusivity"] = compute_quality(clustering.feature_probabilities)
    if draws is not None:
        thinning = math.ceil(len(draws) / _MAX_QUALITY_DRAWS)
        qualities = np.array([compute_quality(draw) for draw in draws[::thinning]])
        sampled = [clustering.get_thinned_draws("weights", 4000), qualities[:, 0], qualities[:, 1]]
        for name, values in zip(["weight", "coherence", "exclusivity"], sampled):
            if name != "weight" or not clustering.has_new_rows:
                table[f"{name}_low"], table[f"{name}_high"] = np.quantile(
                    values, get_interval_quantiles(), 0
                )
    return pd.DataFrame(table, pd.Index(clustering.names, name="cluster"))


def _build_feature_table(
    clustering: ClusterResult,
    draws: np.ndarray | None,
    feature_count: int,
    feature_mask: np.ndarray | None,
) -> pd.DataFrame:
    log_odds, z, separation, trials, _ = clustering.separation
    frex = feature_scores.compute_frex(clustering.feature_probabilities)
    feature_names = clustering.model_frame.encoder.display_names
    if feature_mask is None:
        eligible = np.arange(len(feature_names))
    else:
        eligible = np.flatnonzero(feature_mask)
    rankings = {
        "probable": clustering.feature_probabilities,
        "separating": separation,
        "frex": frex,
    }
    statistics = {
        "probability": clustering.feature_probabilities,
        "log_odds": log_odds,
        "z": z,
        "frex": frex,
    }
    tables = []
    for cluster, name in enumerate(clustering.names):
        for ranking, scores in rankings.items():
            selected = eligible[find_largest(scores[cluster, eligible], feature_count)]
            if ranking == "separating":
                selected = selected[separation[cluster, selected] > 0]
            columns: dict[str, Any] = {"cluster": name, "ranking": ranking}
            columns["feature"] = [feature_names[index] for index in selected]
            columns |= {key: values[cluster, selected] for key, values in statistics.items()}
            if draws is not None:
                columns |= _summarize_feature_draws(
                    draws[:, :, selected], trials[:, selected], cluster
                )
            tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def _summarize_feature_draws(
    draws: np.ndarray, trials: np.ndarray, cluster: int
) -> dict[str, np.ndarray]:
    """Return the intervals and median log-odds of ``cluster`` from ``draws`` (draws, K, features).

    The log-odds are against the mean of the other clusters, weighted by ``trials`` (K, features).
    """
    cluster_draws = draws[:, cluster]
    other_weights = trials + 1e-9
    other_weights[cluster] = 1e-300
    other_draws = np.average(draws, 1, np.broadcast_to(other_weights, draws.shape))
    low, high = np.quantile(cluster_draws, get_interval_quantiles(), 0)
    log_odds = np.subtract(*logit(np.clip([cluster_draws, other_draws], 1e-300, 1 - 1e-16)))
    log_odds_low, log_odds_high = np.quantile(log_odds, get_interval_quantiles(), 0)
    return {
        "low": low,
        "high": high,
        "log_odds_low": log_odds_low,
        "log_odds_high": log_odds_high,
        "log_odds": np.median(log_odds, 0),
    }


def _build_profile_table(clustering: ClusterResult, draws: np.ndarray | None) -> pd.DataFrame:
    index = pd.MultiIndex.from_product(
        [clustering.names, clustering.model_frame.encoder.display_names],
        names=["cluster", "feature"],
    )
    table = {"probability": clustering.feature_probabilities.ravel()}
    if draws is not None:
        table["low"], table["high"] = np.quantile(draws, get_interval_quantiles(), 0).reshape(2, -1)
    return pd.DataFrame(table, index)


def format_row_text(
    clustering: ClusterResult, dataset: Dataset | None, row: int, max_features: int | None = 30
) -> str:
    """Return the document of ``row``, or else its ``max_features`` most frequent features."""
    if dataset is not None and dataset.documents is not None:
        document = dataset.documents[row]
        return document if isinstance(document, str) else " ".join(map(str, document))
    matrix = clustering.occurrences
    feature_names = clustering.model_frame.encoder.display_names
    entries = slice(matrix.indptr[row], matrix.indptr[row + 1])
    columns, counts = matrix.indices[entries], matrix.data[entries]
    labels = []
    for index in np.argsort(-counts, kind="stable")[:max_features]:
        label = feature_names[columns[index]]
        if counts[index] > 1:
            label += f" ×{counts[index]:.0f}"
        labels.append(label)
    return ", ".join(labels) or "(none)"


def _build_row_table(
    clustering: ClusterResult, dataset: Dataset | None, example_count: int, rng: np.random.Generator
) -> pd.DataFrame:
    model_frame = clustering.model_frame
    typicality = clustering.compute_typicality()
    max_memberships = clustering.memberships.max(1)
    if clustering.recurrence:
        support = clustering.recurrence.support
    else:
        support = np.ones(len(max_memberships))
    records = []
    for cluster, name in enumerate(clustering.names):
        members = np.flatnonzero(clustering.labels == cluster)
        distinct = members[np.unique(model_frame.data.index[members], return_index=True)[1]]
        typical_keys = -typicality[distinct], support[distinct] < _MIN_TYPICAL_SUPPORT
        borderline_keys = (
            typicality[distinct],
            max_memberships[distinct].round(6),
            support[distinct],
        )
        rows_by_kind = {
            "typical": distinct[np.lexsort(typical_keys)],
            "borderline": distinct[np.lexsort(borderline_keys)],
            "random": rng.permutation(members),
        }
        if len(clustering.names) == 1:
            del rows_by_kind["borderline"]
        for kind, rows in rows_by_kind.items():
            for row in rows[:example_count]:
                runner_up = _find_runner_up(clustering, cluster, row)
                text = format_row_text(clustering, dataset, row)
                records.append(
                    (name, kind, row, model_frame.ids[row], max_memberships[row], runner_up, text)
                )
    columns = ["cluster", "kind", "row", "id", "membership", "runner_up", "text"]
    table = pd.DataFrame(records, columns=columns)
    if clustering.recurrence:
        table.insert(5, "support", support[table["row"].to_numpy(int)])
    return table


def _find_runner_up(clustering: ClusterResult, cluster: int, row: int) -> str:
    """Return the name of the second choice after ``cluster`` for ``row``, or "" if it has none.

    A runner-up from refits takes precedence over the membership probabilities.
    """
    if clustering.recurrence and clustering.recurrence.runner_up[row] >= 0:
        return clustering.names[clustering.recurrence.runner_up[row]]
    other_memberships = np.where(
        np.arange(len(clustering.names)) == cluster, -1, clustering.memberships[row]
    )
    if other_memberships.max() >= _MIN_RUNNER_UP_MEMBERSHIP:
        return clustering.names[other_memberships.argmax()]
    return ""
