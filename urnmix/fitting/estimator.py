"""A scikit-learn estimator that wraps any mixture model."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import (
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    DensityMixin,
    TransformerMixin,
)
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted, check_non_negative, validate_data

from urnmix.data.cells import BOOLEAN_CODES, MISSING_MARKERS, is_boolean_vocabulary, to_marker
from urnmix.data.dataset import Dataset
from urnmix.errors import DataWarning, format_names
from urnmix.fitting.fit_em import fit_em
from urnmix.io.sources import read
from urnmix.models.family import Estimate
from urnmix.preprocessing.encoders import ENCODERS, CountEncoder
from urnmix.specifications.mixture_model import MixtureModel
from urnmix.specifications.mixtures import MultinomialMixture


class MixtureEstimator(
    ClassNamePrefixFeaturesOutMixin, TransformerMixin, DensityMixin, BaseEstimator
):
    """A wrapper of `fit_em` for scikit-learn's ``Pipeline`` and ``GridSearchCV``.

    `score` is the mean log-likelihood, so a grid search ranks by held-out likelihood.

    Parameters
    ----------
    model : MixtureModel, optional
        By default ``MultinomialMixture(k=2)``.
    k, concentration : optional
        Override these parameters of ``model``, so that a grid search can vary them.
    estimate, effort : str
        As in `fit_em`.
    random_state : int, RandomState or None
        The source of the seed for `fit_em`.

    Attributes
    ----------
    fit_ : Fit
        The result of `fit_em`.
    labels_, weights_, components_ : ndarray
        The ``labels``, ``weights`` and ``components`` of ``fit_``.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> um.MixtureEstimator(k=2, random_state=0).fit(rows).predict_proba(rows).shape
    (40, 2)
    """

    def __init__(
        self,
        model: MixtureModel | None = None,
        *,
        k: int | None = None,
        concentration: Any = None,
        estimate: Estimate = "map",
        effort: str = "normal",
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.model = model
        self.k = k
        self.concentration = concentration
        self.estimate = estimate
        self.effort = effort
        self.random_state = random_state

    def _build_model(self) -> MixtureModel:
        overrides: dict[str, Any] = {"k": self.k, "concentration": self.concentration}
        overrides = {name: value for name, value in overrides.items() if value is not None}
        return replace(self.model or MultinomialMixture(2), **overrides)

    def _is_count_model(self) -> bool:
        return ENCODERS[getattr(self.model, "kind", CountEncoder.kind)] is CountEncoder

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        is_count_model = self._is_count_model()
        tags.input_tags.sparse = True
        tags.input_tags.categorical = True
        tags.input_tags.positive_only = is_count_model
        tags.input_tags.allow_nan = not is_count_model
        return tags

    def _validate_input(self, X: Any, reset: bool) -> Dataset:
        is_count_model = self._is_count_model()
        X = validate_data(
            self,
            X,
            reset=reset,
            accept_sparse="csr",
            dtype="numeric" if is_count_model else None,
            ensure_all_finite=is_count_model,
        )
        if is_count_model:
            check_non_negative(X, type(self).__name__)
        # In a pipeline every column is a feature, so no column is excluded as an id.
        names = list(getattr(self, "feature_names_in_", map(str, range(X.shape[1]))))
        if is_count_model or sparse.issparse(X):
            return read(X, vocabulary=names)
        frame = pd.DataFrame(X, columns=names)
        read_options: dict[str, Any] = {} if reset else {"missing": self._find_unseen_levels(frame)}
        return read(
            frame, columns=names, keep_rows=range(1, len(X) + 1), transpose=False, **read_options
        )

    def _find_unseen_levels(self, frame: pd.DataFrame) -> dict[str, list[Any]]:
        """Return, by column, the levels that are not in the training data, and warn about them.

        A cross-validation fold may contain such levels. They are scored as missing.
        """
        unseen_levels = {}
        for name, levels in self.fit_.levels.items():
            known_markers = set(map(to_marker, levels)) | MISSING_MARKERS
            if is_boolean_vocabulary(levels):
                known_markers |= set(BOOLEAN_CODES)
            values = frame[name].dropna().unique()
            unseen_values = [value for value in values if to_marker(value) not in known_markers]
            if unseen_values:
                unseen_levels[name] = unseen_values
        if unseen_levels:
            message = (
                f"Levels of {format_names(unseen_levels)} that are not in the training data are "
                "treated as missing."
            )
            warnings.warn(message, DataWarning, stacklevel=4)
        return unseen_levels

    def fit(self, X: Any, y: Any = None) -> Self:
        """Fit the model to ``X`` and return the estimator. ``y`` is ignored."""
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        data = self._validate_input(X, reset=True)
        self.fit_ = fit_em(
            self._build_model(), data, estimate=self.estimate, effort=self.effort, seed=seed
        )
        self.labels_ = self.fit_.labels
        self.weights_ = self.fit_.weights
        self.components_ = self.fit_.components
        self._n_features_out = self.fit_.k
        return self

    def fit_predict(self, X: Any, y: Any = None) -> np.ndarray:
        """Fit the model to ``X`` and return the cluster label of each row. ``y`` is ignored."""
        return self.fit(X).labels_

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the membership probabilities of the rows of ``X``, with shape (rows, K)."""
        check_is_fitted(self)
        return self.fit_.predict_proba(self._validate_input(X, reset=False))

    def transform(self, X: Any) -> np.ndarray:
        """Return the membership probabilities, as features for a later pipeline step."""
        return self.predict_proba(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable cluster of each row of ``X``."""
        return self.predict_proba(X).argmax(1)

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the log probability of each row of ``X``."""
        check_is_fitted(self)
        return self.fit_.score_samples(self._validate_input(X, reset=False))

    def score(self, X: Any, y: Any = None) -> float:
        """Return the mean log probability of the rows of ``X``. ``y`` is ignored."""
        return float(self.score_samples(X).mean())
