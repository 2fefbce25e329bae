"""The common interface through which analyses read a fit or a posterior."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.dataset import Dataset
from urnmix.data.survey_design import apply_training_design
from urnmix.errors import (
    DataError,
    InvalidArgumentError,
    UnsupportedCombinationError,
    build_not_found_error,
)
from urnmix.inference.assessment import resampling
from urnmix.inference.assessment.information_criteria import find_redundant_clusters
from urnmix.inference.em.options import Effort
from urnmix.inference.partitions import (
    Recurrence,
    build_contingency_table,
    compute_recurrence,
    match_clusters,
)
from urnmix.results import feature_scores
from urnmix.results.feature_scores import Separation
from urnmix.results.fitted_model import FittedModel
from urnmix.specifications.capabilities import Trait, require_supported
from urnmix.specifications.model_frame import ModelFrame
from urnmix.specifications.sequence_frame import SequenceFrame


@dataclass(frozen=True, eq=False)
class ClusterResult:
    """The clusters of a fit or a posterior, on the training rows or on new ones.

    This class is for mixed membership, in which a row has a proportion of each topic or state.
    In `LabelClusterResult`, each row belongs to exactly one cluster.

    Attributes
    ----------
    model_frame : ModelFrame
        The model, and the rows that ``memberships`` describes.
    fitted_model : FittedModel
        The parameters or their draws, with the training rows.
    names : list of str
        The name of each cluster.
    variables : dict of ndarray
        The point estimates or posterior means, by name.
    memberships : ndarray (rows, K)
        The cluster probabilities or proportions of each row.
    draws : Dataset, optional
        The posterior group.
    recurrence : Recurrence, optional
        The agreement with independent refits, if there were any.
    training_result : ClusterResult, optional
        The result on the training rows, if these rows are new.
    """

    model_frame: ModelFrame
    fitted_model: FittedModel
    names: list[str]
    variables: dict[str, np.ndarray]
    memberships: np.ndarray
    draws: Any = None
    recurrence: Recurrence | None = None
    training_result: ClusterResult | None = None

    @property
    def weights(self) -> np.ndarray:
        """The proportion of each cluster, with shape (K,)."""
        return self.variables["weights"]

    @property
    def components(self) -> np.ndarray:
        """The parameters of each cluster, with shape (K, features)."""
        return self.variables["components"]

    @property
    def sds(self) -> np.ndarray | None:
        """The standard deviations of normal items, with shape (K, normal items)."""
        return self.variables.get("sds") if self.model_frame.encoder.numeric else None

    @property
    def precision(self) -> np.ndarray | None:
        """The precision of a Dirichlet-multinomial, with shape (K,)."""
        precision = self.variables.get("precision")
        if precision is None or precision.shape != (len(self.names),):
            return None
        return precision

    def require_support(self, *operations: str) -> None:
        """Raise `UnsupportedCombinationError` unless the capability table allows ``operations``."""
        require_supported(*operations, *self.fitted_model.traits)

    def predict_proba(self, data: Any) -> np.ndarray:
        """Return p(cluster | row) for the rows of ``data``, with shape (rows, K)."""
        return self.apply_to_data(data)[0].memberships

    def refit_rows(self, count: int, effort: Effort, rng: np.random.Generator) -> np.ndarray:
        """Return the labels from ``count`` independent fits, each to 80% of the training rows."""
        fitted_model = self.fitted_model
        refitter = fitted_model.model_frame.refitter
        return resampling.refit_labels(refitter, fitted_model.estimate, effort, rng.spawn(count))

    @property
    def has_new_rows(self) -> bool:
        """Whether the rows are new rows rather than the training rows."""
        return self.training_result is not None

    @cached_property
    def labels(self) -> np.ndarray:
        """The most probable cluster of each row, with shape (rows,)."""
        return self.memberships.argmax(1)

    @cached_property
    def feature_probabilities(self) -> np.ndarray:
        """The probability of each column of `occurrences`, in each cluster."""
        return self.model_frame.encoder.compute_occurrence_probabilities(self.components, self.sds)

    def compute_probability_draws(self, count: int) -> Any:
        """Return about ``count`` posterior draws of `chances`, or None for a point estimate."""
        draws = self.get_thinned_draws("components", count)
        sds = None if self.sds is None else self.get_thinned_draws("sds", count)
        return (
            None
            if draws is None
            else self.model_frame.encoder.compute_occurrence_probabilities(draws, sds)
        )

    @cached_property
    def occurrences(self) -> sparse.csr_array:
        """The count of each feature of ``components`` in each row, with shape (rows, features)."""
        return self.model_frame.count_occurrences()

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of observations whose most probable cluster is each cluster."""
        frequency = self.model_frame.data.frequency
        return np.bincount(self.labels, frequency, len(self.names)).astype(int)

    def list_redundant_clusters(self) -> tuple[list[int], list[int]]:
        """Return the indices of the empty clusters, and those of the duplicate clusters.

        Emptiness is judged by weight, because a topic or state can matter without being the most
        probable in any row.
        """
        return np.flatnonzero(self.weights < 0.001 / len(self.names)).tolist(), []

    def compute_feature_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected successes and trials of each feature, both of shape (K, features)."""
        event_count = self.model_frame.data.frequency @ self.occurrences.sum(1)
        trial_count = event_count / (self.weights @ self.components).sum()
        trials = np.outer(self.weights, np.full(len(self.components.T), trial_count))
        return trials * self.components, trials

    def compute_typicality(self) -> np.ndarray:
        """Return each row's proportion of its largest cluster, as a score of how typical it is."""
        return self.memberships.max(1)

    @cached_property
    def separation(self) -> Separation:
        """The ranking of each cluster's distinguishing features, on the training rows."""
        clustering = self.training_result or self
        has_memberships = not np.isnan(clustering.memberships).any()
        if has_memberships:
            counts, trials = clustering.compute_feature_counts()
        else:
            counts, trials = ClusterResult.compute_feature_counts(clustering)
        encoder = clustering.model_frame.encoder
        is_two_sided = encoder.kind == "binary" and not encoder.open_vocabulary
        return feature_scores.measure_separation(
            counts, trials, clustering.feature_probabilities, is_two_sided
        )

    def tabulate_clusters(self) -> pd.DataFrame:
        """Return a table of each cluster's weight, size and most distinguishing features."""
        encoder = self.model_frame.encoder
        descriptions = []
        for cluster, probabilities in enumerate(self.feature_probabilities):
            features = self.separation.rank_features(cluster, 6)
            if len(self.names) == 1:
                features = np.argsort(-probabilities, kind="stable")[:6]
            if encoder.kind == "counts":
                labels = [encoder.features[feature] for feature in features]
            else:
                labels = [
                    f"{encoder.display_names[feature]} {probabilities[feature]:.0%}"
                    + self.separation.format_direction(cluster, feature)
                    for feature in features[:4]
                ]
            descriptions.append(", ".join(labels))
        columns = {"weight": self.weights, "rows": self.sizes, "stands out in": descriptions}
        return pd.DataFrame(columns, pd.Index(self.names, name="cluster"))

    def get_thinned_draws(self, name: str, count: int) -> Any:
        """Return about ``count`` draws of ``name`` over all chains, or None without draws."""
        if self.draws is None:
            return None
        values = self.draws[name].values
        thinning_interval = math.ceil(values.shape[0] * values.shape[1] / count)
        values = values[:, ::thinning_interval]
        return values.reshape(-1, *values.shape[2:])

    def match_dataset(self, data: Any) -> Dataset | None:
        """Return ``data`` with its texts and other columns, verified to be this result's rows."""
        return None if data is None else self.model_frame.match_dataset(data)

    def compute_unit_labels(self) -> np.ndarray:
        """Return the most probable cluster of each row, or for an HMM of each step."""
        if isinstance(self.model_frame, SequenceFrame):
            return np.concatenate(
                self.fitted_model.compute_smoothed_states(self.model_frame)
            ).argmax(1)
        return self.labels

    def with_refits(self, labels: np.ndarray) -> ClusterResult:
        """Return a copy with the support and recurrence computed from the refits' ``labels``."""
        model_frame = self.model_frame
        fitted_model = self.fitted_model
        # The labelled units are the rows, or for an HMM the steps of all sequences.
        units, row_indices = model_frame.index_labelled_units()
        is_blank = model_frame.bound_model.find_blank_rows()[model_frame.data.index]
        unit_weights = (model_frame.data.frequency * ~is_blank)[row_indices]
        unit_labels = self.compute_unit_labels()
        refits = labels[:, units]
        merge_index = fitted_model.merge_index
        if merge_index is not None:
            unmerged = next(fitted_model.iter_e_steps(model_frame)).compute_labels()[units]
            frequency = model_frame.data.frequency[row_indices]
            tables = (
                build_contingency_table(refit, unmerged, len(merge_index), frequency)
                for refit in refits
            )
            refits = np.array(
                [merge_index[match_clusters(table)][refit] for table, refit in zip(tables, refits)]
            )
        recurrence = compute_recurrence(unit_labels, refits, len(self.names), unit_weights)
        unit_counts = np.maximum(np.bincount(row_indices, minlength=len(is_blank)), 1)
        support = np.bincount(row_indices, recurrence.support, len(is_blank)) / unit_counts
        # Every refit assigns a blank row to its largest cluster, so agreement is uninformative.
        support = np.where(is_blank, self.memberships.max(1), support)
        return replace(
            self,
            recurrence=recurrence._replace(support=support),
            fitted_model=fitted_model.with_refit_labels(labels),
        )

    def ensure_refits(self) -> ClusterResult:
        """Return the result with a few refits, if it is a built-in mixture that has none yet."""
        is_builtin_mixture = (
            self.fitted_model.has_row_likelihoods and not self.model_frame.pymc_role
        )
        if self.recurrence or self.has_new_rows or not is_builtin_mixture:
            return self
        return self.with_refits(self.fitted_model.compute_refit_labels())

    @property
    def cluster_support(self) -> np.ndarray:
        """The mean support of each cluster's rows, after refits."""
        assert self.recurrence is not None
        weighted_support = self.model_frame.data.frequency * self.recurrence.support
        sizes = np.where(self.sizes > 0, self.sizes, np.nan)
        return np.bincount(self.labels, weighted_support, len(self.names)) / sizes

    def apply_to_data(self, data: Any) -> tuple[ClusterResult, Dataset | None]:
        """Return the result on ``data``, which has training or new rows, and its dataset."""
        if data is None:
            return self, None
        dataset = self.model_frame.read_new_rows(data)
        with warnings.catch_warnings(action="ignore"), suppress(DataError):
            return self, self.model_frame.match_dataset(dataset)
        if isinstance(dataset, Dataset):
            dataset = apply_training_design(dataset, self.model_frame.encoder.schema)
        model_frame = self.model_frame.encode_new_rows(dataset, source=data)
        memberships = self.fitted_model.predict_proba(model_frame)
        weights = np.average(
            memberships, 0, model_frame.data.frequency * model_frame.survey_weights
        )
        if isinstance(model_frame, SequenceFrame):
            dataset = model_frame.match_dataset(dataset)
        clustering = replace(
            self,
            model_frame=model_frame,
            variables=self.variables | {"weights": weights},
            memberships=memberships,
            recurrence=None,
            training_result=self,
        )
        return clustering, dataset

    def tabulate_memberships(self) -> pd.DataFrame:
        """Return each row's id, cluster and probabilities, and its support if there are refits."""
        table = build_membership_table(self.model_frame.ids, self.memberships, self.names)
        return table.assign(support=self.recurrence.support) if self.recurrence else table

    def tabulate_components(self) -> pd.DataFrame:
        """Return the components, with a row for each feature and a column for each cluster."""
        encoder = self.model_frame.encoder
        columns = [f"cluster {name}" for name in self.names]
        table = pd.DataFrame(self.components.T, encoder.names, columns)
        table = table.reset_index(names="feature")
        if self.sds is not None:
            sd_names = self.model_frame.coords["normal_item"] + " (sd)"
            sd_table = pd.DataFrame(self.sds.T, sd_names, columns).reset_index(names="feature")
            return pd.concat([table, sd_table], ignore_index=True)
        if (
            not encoder.numeric
            and len(encoder.levels) == len(table)
            and encoder.describe_encoding()
        ):
            return table.assign(level=[item_levels[-1] for item_levels in encoder.levels])
        return table


class LabelClusterResult(ClusterResult):
    """A result in which each row has one latent label, with ``memberships`` as its posterior."""

    def list_redundant_clusters(self) -> tuple[list[int], list[int]]:
        """Return the indices of the empty clusters, and those of the duplicate clusters."""
        return find_redundant_clusters(self.model_frame.data.frequency, self.memberships)

    def compute_feature_counts(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the expected successes and trials of each feature, both of shape (K, features)."""
        model_frame = self.model_frame
        row_weights = model_frame.data.frequency * model_frame.survey_weights
        weighted_memberships = self.memberships * row_weights[:, None]
        counts = (self.occurrences.T @ weighted_memberships).T
        trials = model_frame.encoder.count_trials(
            model_frame.get_row_matrix(), weighted_memberships, counts
        )
        if self.precision is not None:
            # Under overdispersion, the effective length of a long row is about `precision`.
            lengths = self.occurrences.sum(1)[:, None]
            effective_lengths = lengths * (1 + self.precision) / (lengths + self.precision)
            cluster_trials = (weighted_memberships * effective_lengths).sum(0)
            trials = np.broadcast_to(cluster_trials[:, None], counts.shape)
            return trials * self.components, trials
        if any(model_frame.learned.group_features):
            # The observed counts include the group effects, and the components do not.
            return trials * self.components, trials
        return counts, trials

    def compute_typicality(self) -> np.ndarray:
        """Return each row's log-likelihood ratio of its cluster against the average component.

        For an open vocabulary, the ratio is normalized by the row's length.
        """
        encoder = self.model_frame.encoder
        probabilities = np.clip(self.feature_probabilities, 1e-9, 1 - 1e-9)
        average = np.clip(self.weights @ probabilities, 1e-9, 1 - 1e-9)
        log_ratios = self.occurrences @ np.log(probabilities / average).T
        absence_ratios = (
            encoder.compute_absence_log_probabilities(probabilities)
            - encoder.compute_absence_log_probabilities(average)
        ).T
        if absence_ratios.any():
            is_nonzero = self.model_frame.get_row_matrix() != 0
            log_ratios += absence_ratios.sum(0) - is_nonzero @ absence_ratios
        if encoder.open_vocabulary:
            lengths = self.occurrences.sum(1)
            # Adding the median length shrinks the noisy scores of short rows toward 0.
            log_ratios /= (lengths + np.median(lengths) + 1)[:, None]
        return log_ratios[np.arange(len(log_ratios)), self.labels]


def build_cluster_result(
    fitted_model: FittedModel,
    names: list[str],
    variables: dict[str, np.ndarray],
    memberships: np.ndarray,
    draws: Any = None,
) -> ClusterResult:
    """Return the result on the training rows, of the class that suits the model."""
    model_frame = fitted_model.model_frame
    is_mixed_membership = model_frame.model.traits & {Trait.LDA, Trait.HMM}
    result_class = ClusterResult if is_mixed_membership else LabelClusterResult
    return result_class(model_frame, fitted_model, names, variables, memberships, draws)


def build_membership_table(
    ids: np.ndarray, memberships: np.ndarray, names: list[str]
) -> pd.DataFrame:
    """Return a table of each row's id, most probable cluster, and probability of each cluster."""
    table = pd.DataFrame(memberships, columns=[f"p({name})" for name in names])
    table.insert(0, "cluster", np.array(names, object)[memberships.argmax(1)])
    table.insert(0, "id", ids)
    return table


def get_cluster_names(names: Sequence[str], k: int) -> list[str]:
    """Return ``names``, or the indices 0 to ``k`` - 1 as strings if ``names`` is empty."""
    return list(names) or [str(cluster) for cluster in range(k)]


def find_cluster(key: Any, names: list[str]) -> int:
    """Return the index of the cluster ``key``, which is read as a name or else as an index."""
    if str(key) in names:
        return names.index(str(key))
    if isinstance(key, Integral) and 0 <= int(key) < len(names) and not names[int(key)].isdigit():
        return int(key)
    raise build_not_found_error("cluster", str(key), names)


def validate_names(names: Sequence[str] | dict[int, str], current: list[str]) -> tuple[str, ...]:
    """Return K distinct names from a full list, or from a dict of updates to ``current``."""
    k = len(current)
    if isinstance(names, dict):
        by_index = {find_cluster(key, current): name for key, name in names.items()}
        names = [by_index.get(index, name) for index, name in enumerate(current)]
    if isinstance(names, str) or len(names) != k or len(set(map(str, names))) != k:
        raise InvalidArgumentError(
            f"Give {k} distinct names, or a dict from the numbers 0 to {k - 1} to names."
        )
    return tuple(map(str, names))


def require_memberships(memberships: np.ndarray) -> np.ndarray:
    """Return ``memberships``, or raise if they are NaN because a PyMC model defines none."""
    if np.isnan(memberships).any():
        raise UnsupportedCombinationError(
            "Memberships are undefined for this pymc_model, since its likelihood of a row is not "
            "a sum of one term for each entry of 'weights' or 'row_weights'. Write the likelihood "
            "as such a sum, or read the model's variables directly."
        )
    return memberships
