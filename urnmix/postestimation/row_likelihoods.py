"""Per-row cluster likelihoods, sampling designs and columns: the inputs of post-estimation."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from urnmix.data.cells import normalize_text
from urnmix.data.dataset import Dataset, read_column
from urnmix.data.labels import encode_label_column, find_group_column
from urnmix.data.schema import CellRules
from urnmix.data.survey_design import encode_design
from urnmix.errors import DataWarning, InvalidArgumentError, InvalidDataError
from urnmix.inference.sampling_design import SamplingDesign
from urnmix.preprocessing.binning import Axis, group_by_value
from urnmix.preprocessing.sequences import is_time_varying
from urnmix.results.cluster_result import ClusterResult, LabelClusterResult


class RowLikelihoods(NamedTuple):
    """The likelihood of each row under each cluster, excluding the mixing weights.

    Attributes
    ----------
    names, captions : list of str
        Each cluster's name, and its name followed by its top features if it is only a number.
    values : ndarray (unique rows, K)
        The likelihoods; or, if ``is_mixed_membership``, each row's cluster proportions.
    unique_row_indices : ndarray (rows,)
        The index of each row in ``values``.
    iter_alternatives : callable
        Returns (values, mixing weights) pairs under other plausible clusterings.
    unit_noun : str
        The plural noun for the sampling units in notes.
    """

    names: list[str]
    captions: list[str]
    values: np.ndarray
    unique_row_indices: np.ndarray
    frequency: np.ndarray
    survey_weights: np.ndarray  # each row's survey weight, or 1
    mixing_weights: np.ndarray
    is_mixed_membership: bool
    design: SamplingDesign
    is_training_data: bool = False
    iter_alternatives: Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]] = tuple
    unit_noun: str = "groups"

    @classmethod
    def from_memberships(
        cls,
        names: list[str],
        memberships: np.ndarray,
        frequency: np.ndarray,
        is_mixed_membership: bool,
        survey_weights: np.ndarray | None,
        design: SamplingDesign,
    ) -> RowLikelihoods:
        """Derive the likelihoods from ``memberships``, for a result that cannot evaluate them."""
        if survey_weights is None:
            survey_weights = np.ones(len(frequency))
        mixing_weights = np.maximum(np.average(memberships, 0, frequency * survey_weights), 1e-300)
        return cls(
            names,
            names,
            memberships if is_mixed_membership else memberships / mixing_weights,
            np.arange(len(frequency)),
            frequency,
            survey_weights,
            mixing_weights,
            is_mixed_membership,
            design,
        )

    @classmethod
    def from_clustering(cls, clustering: ClusterResult, dataset: Dataset | None) -> RowLikelihoods:
        """Evaluate the likelihoods of the rows of ``clustering``, with ``dataset``'s design."""
        model_frame = clustering.model_frame
        fitted_model = clustering.fitted_model
        unique_rows = model_frame.data
        survey_weights, design = get_row_design(clustering, dataset)
        captions = _build_captions(clustering)
        if not fitted_model.has_row_likelihoods:

            def convert_memberships(memberships: np.ndarray) -> RowLikelihoods:
                return cls.from_memberships(
                    clustering.names,
                    memberships,
                    unique_rows.frequency,
                    not isinstance(clustering, LabelClusterResult),
                    survey_weights,
                    design,
                )

            def iter_membership_draws() -> Iterator[tuple[np.ndarray, np.ndarray]]:
                for memberships in fitted_model.iter_membership_draws(model_frame):
                    draw = convert_memberships(model_frame.expand_rows(memberships))
                    yield draw.values, draw.mixing_weights

            likelihoods = convert_memberships(clustering.memberships)
            return likelihoods._replace(captions=captions, iter_alternatives=iter_membership_draws)

        has_units = unique_rows.sampling_unit_index is not None or (
            dataset is not None and "sampling_units" in dataset.schema.design
        )
        has_training_weights = model_frame.is_survey or bool((survey_weights == 1).all())
        return cls(
            clustering.names,
            captions,
            fitted_model.evaluate_likelihoods(model_frame, fitted_model.parameters),
            unique_rows.index,
            unique_rows.frequency,
            survey_weights,
            fitted_model.get_mixing_weights(fitted_model.parameters),
            is_mixed_membership=False,
            design=design,
            is_training_data=not clustering.has_new_rows and has_training_weights,
            iter_alternatives=partial(_iter_likelihood_draws, clustering),
            unit_noun="units" if has_units else "groups",
        )


def _build_captions(clustering: ClusterResult) -> list[str]:
    """Return the cluster names, with three top words after each number for an open vocabulary."""
    top_words = (
        clustering.tabulate_clusters()["stands out in"].str.split(", ").str[:3].str.join(", ")
    )
    has_open_vocabulary = clustering.model_frame.encoder.open_vocabulary
    return [
        f"{name}: {words}" if name.isdigit() and has_open_vocabulary and words else name
        for name, words in top_words.items()
    ]


def _iter_likelihood_draws(clustering: ClusterResult) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the likelihoods and mixing weights for each draw of the parameters or memberships."""
    model_frame = clustering.model_frame
    fitted_model = clustering.fitted_model
    if fitted_model.has_parameter_draws:
        for draw in fitted_model.compute_parameter_draws():
            yield (
                fitted_model.evaluate_likelihoods(model_frame, draw),
                fitted_model.get_mixing_weights(draw),
            )
    elif not model_frame.bound_model.mixing.varies_by_row:
        training_frame = fitted_model.model_frame
        for training_memberships, memberships in zip(
            fitted_model.iter_membership_draws(training_frame),
            fitted_model.iter_membership_draws(model_frame),
        ):
            weights = np.average(training_memberships, 0, training_frame.data.counts) + 1e-300
            yield memberships / weights, weights


def get_row_design(
    clustering: ClusterResult, dataset: Dataset | None
) -> tuple[np.ndarray, SamplingDesign]:
    """Return each row's survey weight and the design: the dataset's, or else the fit's.

    Without sampling units, any groups are the units.
    """
    model_frame = clustering.model_frame
    weights = model_frame.survey_weights
    design = SamplingDesign(model_frame.data.sampling_unit_index, model_frame.data.stratum_index)
    design = design.select_rows(model_frame.data.index)
    if dataset is not None and dataset.schema.is_survey:
        declared = encode_design(dataset)
        if dataset.schema.get_column("survey weight"):
            weights = np.asarray(declared.survey)
        if dataset.schema.design:
            design = SamplingDesign(declared.units, declared.strata)
    if design.units is not None:
        return weights, design
    groups = _get_group_indices(clustering, dataset)
    if groups is None:
        return weights, design
    if design.strata is None:
        return weights, SamplingDesign(groups)
    if _is_nested(design.strata, groups):  # the design fixed the groups, so they were not sampled
        return weights, design
    return weights, SamplingDesign(
        groups, design.strata if _is_nested(groups, design.strata) else None
    )


def _is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Return whether each value of ``inner`` occurs with a single value of ``outer``."""
    return np.unique([inner, outer], axis=1).shape[1] == len(np.unique(inner))


def reject_mismatched_design(clustering: ClusterResult, dataset: Dataset | None) -> None:
    """Raise if ``dataset`` declares a survey design that the fit did not have."""
    if dataset is None or not dataset.schema.is_survey:
        return
    weights, *columns = encode_design(dataset)
    model_frame = clustering.model_frame
    fitted_columns = [model_frame.data.sampling_unit_index, model_frame.data.stratum_index]
    is_equal = model_frame.is_survey and np.allclose(
        np.asarray(weights), model_frame.survey_weights
    )
    for declared, fitted in zip(columns, fitted_columns):
        if declared is not None:
            is_equal &= fitted is not None and _is_nested(declared, model_frame.expand_rows(fitted))
    if not is_equal:
        raise InvalidDataError(
            "The data has another survey design than the fit, and goodness_of_fit tests the "
            "estimates of the fit. Fit the model to this data first."
        )


def _get_group_indices(clustering: ClusterResult, dataset: Dataset | None) -> np.ndarray | None:
    """Return each row's group index, or None. A row with a missing group is a singleton group."""
    model_frame = clustering.model_frame
    name = dataset and find_group_column(dataset, model_frame.encoder.schema.get_column("group"))
    if (
        dataset is not None
        and not name
        and clustering.has_new_rows
        and model_frame.encoder.group_names
    ):
        message = "The new rows have no column of groups, so each row counts as independent."
        warnings.warn(message, DataWarning, stacklevel=5)
    if dataset is None or not name:
        groups = model_frame.data.group_index
        has_known_groups = groups is not None and groups.max() < len(
            model_frame.encoder.group_names
        )
        return model_frame.expand_rows(groups) if has_known_groups else None
    codes, names = encode_label_column(dataset, name)
    return np.where(codes < 0, len(names) + np.arange(len(codes)), codes)


def get_row_column(clustering: ClusterResult, dataset: Dataset | None, source: Any) -> pd.Series:
    """Return the column for ``source``, which is a column name or one value per row.

    Without ``dataset``, only the fit's sampling-unit and group columns are available by name.
    """
    model_frame = clustering.model_frame
    if not isinstance(source, str):
        values = (dataset or model_frame).align_values(source, "values")
        return as_column(values, len(model_frame.ids))
    if dataset is not None:
        if is_time_varying(dataset, source):
            raise InvalidArgumentError(
                f"Column {source!r} varies within sequences, so a sequence has no single value of "
                f"it. Use prevalence(by={source!r}) (urnmix prevalence), which counts steps."
            )
        return dataset.column(source)
    encoder = model_frame.encoder
    unit_column = encoder.schema.design.get("sampling_units", "")
    if encoder.unit_names and normalize_text(source) == normalize_text(unit_column):
        unit_indices = model_frame.expand_rows(model_frame.data.sampling_unit_index)
        return pd.Series(np.array(encoder.unit_names, object)[unit_indices], name=unit_column)
    group_column = encoder.schema.get_column("group")
    if group_column and normalize_text(source) == normalize_text(group_column):
        group_indices = model_frame.expand_rows(model_frame.data.group_index)
        return pd.Series(np.array(encoder.group_names, object)[group_indices], name=group_column)
    raise InvalidArgumentError(
        f"{source!r} names a column of the data. Pass the data (SOURCE) too."
    )


def as_column(values: Any, row_count: int) -> pd.Series:
    """Return ``values`` as a Series of length ``row_count``, parsing text like a data column."""
    if np.ndim(values) != 1 or len(values) != row_count:
        raise InvalidArgumentError(
            f"The column has {np.size(values):,} values for {row_count:,} rows."
        )
    column = pd.Series(values).reset_index(drop=True)
    if column.dtype.kind in "biufM" or isinstance(
        column.dtype, pd.CategoricalDtype | pd.PeriodDtype
    ):
        return column
    return read_column(column.to_frame("values"), "values", CellRules()).rename(column.name)


def build_column_axis(clustering: ClusterResult, column: pd.Series) -> Axis:
    """Return the table axis for ``column``. Numeric groups, strata and units are not binned."""
    schema = clustering.model_frame.encoder.schema
    return group_by_value(
        column, column.name not in [*schema.get_columns("group"), *schema.design.values()]
    )
