"""Document completion: predicting half of each held-out document from its other half."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.dataset import Data
from urnmix.diagnostics.loo import compare_pointwise
from urnmix.errors import InvalidArgumentError, validate_choice, validate_integer
from urnmix.fitting.execution_context import resolve_seed, use_execution_context
from urnmix.fitting.point_fits import fit_model_frame
from urnmix.inference.assessment.resampling import merge_fold_values
from urnmix.inference.em.options import EFFORTS, EMOptions
from urnmix.inference.parallel import executor, progress
from urnmix.inference.sampling_design import SamplingDesign
from urnmix.inference.unique_rows import deduplicate_rows
from urnmix.preprocessing.conversion import as_dataset
from urnmix.specifications.capabilities import get_schema_traits
from urnmix.specifications.model import GenerativeModel, require_model
from urnmix.specifications.model_frame import ModelFrame


def _split_tokens(
    model_frame: ModelFrame, rng: np.random.Generator
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """Return the observed and the held-out counts. Each token is held out with probability 0.5."""
    counts = model_frame.data.matrix[model_frame.data.observations]
    observed = counts.copy()
    observed.data = rng.binomial(counts.data, 0.5).astype(np.int32)
    observed.eliminate_zeros()
    return observed, counts - observed


def _score_held_out_tokens(
    fit: Any, observed: sparse.csr_array, held_out: sparse.csr_array
) -> np.ndarray:
    """Return Σ log p(held-out token | observed tokens) for each document."""
    model_frame = replace(
        fit.model_frame, data=deduplicate_rows(observed), ids=np.arange(observed.shape[0])
    )
    responsibilities = fit.fitted_model.predict_proba(model_frame)
    entries = held_out.tocoo()
    probabilities = np.zeros(entries.nnz)
    observed_counts = observed[entries.row, entries.col] if entries.nnz else 0
    for cluster, component in enumerate(fit.components):
        word_probabilities = component[entries.col]
        precisions = fit.variables.get("precision")
        if precisions is not None:  # burstiness: an observed word is more likely to occur again
            precision = precisions[cluster]
            word_probabilities = (precision * word_probabilities + observed_counts) / (
                precision + observed.sum(1)[entries.row]
            )
        probabilities += responsibilities[entries.row, cluster] * word_probabilities
    return np.bincount(entries.row, entries.data * np.log(probabilities), held_out.shape[0])


def compute_completion_scores(
    model_frame: ModelFrame, folds: int, effort: str, seed: int
) -> tuple[np.ndarray, int]:
    """Return each document's cross-validated score, and the number of tokens scored.

    The folds and the split of the tokens depend only on the data and ``seed``.
    """
    rng = np.random.default_rng(seed)
    unique_rows = model_frame.data
    if folds > len(unique_rows.observations):
        raise InvalidArgumentError(f"There are too few rows for {folds} folds.")
    fold_indices = SamplingDesign().assign_folds(unique_rows.observations, folds, rng)
    observed, held_out = _split_tokens(model_frame, rng)
    em_options = EMOptions(effort=EFFORTS[effort]._replace(searches=1))
    row_indices = np.repeat(np.arange(len(unique_rows.index)), unique_rows.frequency)

    def score_fold(fold: int) -> np.ndarray:
        frequency = np.bincount(row_indices[fold_indices != fold], minlength=len(unique_rows.index))
        training_frame = model_frame.select_rows(frequency)
        with progress.suppress_progress():
            fit = fit_model_frame(training_frame, em_options, seed + fold)
        return _score_held_out_tokens(
            fit, observed[fold_indices == fold], held_out[fold_indices == fold]
        )

    fold_scores = executor.map_with_progress(
        f"Completing documents, K={model_frame.model.k}", score_fold, zip(range(folds))
    )
    return merge_fold_values(fold_scores, fold_indices), int(held_out.sum())


def compare_completion(
    models: Sequence[GenerativeModel] | Mapping[str, GenerativeModel],
    data: Data,
    *,
    folds: int = 5,
    effort: str = "normal",
    seed: int | None = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Rank LDA and mixtures of counts by how well they complete held-out documents.

    If LDA scores clearly higher, the documents need more than one topic each.

    Parameters
    ----------
    models : list or dict of Model
    data : Dataset, DataFrame, array or sparse matrix
    folds : int
    effort, seed, jobs, client, progress
        As in `fit_em`.

    Returns
    -------
    DataFrame
        Best first: ``elpd``, ``se``, ``elpd_diff``, ``dse``, ``weight`` and ``per_token``.

    References
    ----------
    Wallach, Murray, Salakhutdinov and Mimno (2009), Evaluation methods for topic models.

    Examples
    --------
    >>> data = um.LDA(3, 0.05, 1.0).simulate(100, 60, seed=1).data
    >>> models = {"topics": um.LDA(3), "clusters": um.MultinomialMixture(3)}
    >>> um.compare_completion(models, data, seed=1).index[0]
    'topics'
    """
    if not isinstance(models, Mapping):
        names = [f"{type(model).__name__}, K={getattr(model, 'k', '?')}" for model in models]
        if len(set(names)) < len(names):
            names = [f"{number}. {name}" for number, name in enumerate(names, 1)]
        models = dict(zip(names, models))
    settings = (
        validate_integer("folds", folds, 2),
        validate_choice("effort", effort, EFFORTS),
        resolve_seed(seed),
    )
    dataset = as_dataset(data)
    scores = {}
    token_count = 1
    for model in models.values():
        require_model(model, "compare_completion", *get_schema_traits(dataset.schema))
    with use_execution_context(jobs, progress, client):
        for name, model in models.items():
            scores[name], token_count = compute_completion_scores(
                model.encode_data(dataset), *settings
            )
    table = compare_pointwise(pd.DataFrame(scores)).rename_axis("model")
    table["per_token"] = table["elpd"] / max(token_count, 1)
    return table.sort_values("elpd", ascending=False)
