"""`check`: prior and posterior predictive checks."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from urnmix.data.dataset import Data
from urnmix.diagnostics.check_result import Checks
from urnmix.diagnostics.goodness_of_fit.result import format_dependence_advice
from urnmix.diagnostics.loo import estimate_loo
from urnmix.errors import InvalidArgumentError, UnsupportedCombinationError, validate_integer
from urnmix.fitting.execution_context import resolve_seed, use_execution_context
from urnmix.inference.assessment import predictive_checks
from urnmix.inference.assessment.predictive_checks import (
    DataSummary,
    Replicates,
    Simulator,
    build_simulator,
    compute_upper_tail,
    standardize_columns,
)
from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.hmm.bound_hmm import BoundHMM, FewSequenceHMM
from urnmix.inference.lda.bound_lda import BoundLDA
from urnmix.models.marginalized import bind_dense_rows
from urnmix.models.mixing.dirichlet import DirichletMixing
from urnmix.preprocessing.encoders import CountEncoder
from urnmix.results.posterior import get_parameter_draws, load_model_frame
from urnmix.specifications.item_mixtures import ItemMixture
from urnmix.specifications.model import GenerativeModel, Model, require_model
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.memory import require_memory

_SIGNIFICANCE_LEVEL = 0.01
# With more features than these limits, only the most variable features are paired.
_MAX_PAIRED_ITEMS = 1000
_MAX_PAIRED_WORDS = 100
_MAX_LISTED_PAIRS = 5000
# In nats. A row's leave-one-out score is lower than that of an identical simulated row, and the
# two must still count as tied.
_TIE_TOLERANCE = 0.25
_ADVICE = {
    "feature frequencies": 'The prior may pull too hard. Try another concentration, or "auto".',
    "pairwise dependence": "Some features go together more than the model allows. Try a larger K, "
    "or merge or drop one of each such pair, which check lists.",
    "response patterns": "The patterns' counts are not those of independent items. Try a larger K.",
    "burstiness": "A feature that occurs in a row recurs there at another rate than the model "
    "allows, so memberships are overconfident. {burstiness}",
    "persistence": "Steps repeat the one before at another rate than the chain allows. Try more "
    "states, or a longer interval between steps.",
    "worst rows": "Some rows fit far worse than any simulated row. Read those in .worst_rows, and "
    "drop any that do not belong.",
}
_BURSTINESS_ADVICE = {
    "MultinomialMixture": "Try DirichletMultinomialMixture.",
    "DirichletMultinomialMixture": "One precision a cluster does not suit all features. Try a "
    "larger K, or leave out the rarest or the most erratic features.",
    "LDA": "Try more topics, or compare it with DirichletMultinomialMixture.",
}


def check(
    post: xr.DataTree | GenerativeModel,
    data: Data | None = None,
    *,
    replicates: int = 200,
    seed: int | None = None,
    jobs: int | None = None,
    progress: bool | None = None,
) -> Checks:
    """Compare the data with data simulated from a posterior, or from a model's prior.

    Parameters
    ----------
    post : DataTree or Model
        A posterior from `sample`; or a model, for prior predictive checks.
    data : optional
        The data. A posterior stores its data, and ``data`` must then match it.
    replicates : int
        The number of simulated data sets, at least 200. Each has the row lengths and missing
        cells of the observed data.
    seed, jobs, progress
        As in `fit_em`. The seed defaults to the posterior's.

    Returns
    -------
    Checks

    References
    ----------
    Gelman, Meng and Stern (1996), Posterior predictive assessment of model fitness via realized
    discrepancies.

    Examples
    --------
    >>> model, probabilities = um.BernoulliMixture(2), [[0.9] * 6, [0.2] * 6]
    >>> data = model.simulate(200, weights=[0.5, 0.5], components=probabilities, seed=1).data
    >>> um.check(um.sample(model.with_k(1), data, seed=1)).passed  # one cluster is too few
    False
    """
    replicate_count = validate_integer("replicates", replicates, 200)
    with use_execution_context(jobs, progress):
        if isinstance(post, Model):
            if data is None:
                raise InvalidArgumentError(
                    "Prior predictive checks need the data: check(model, data)."
                )
            model_frame = require_model(post, "check").encode_data(data).estimate_priors()
            return run_predictive_checks(model_frame, None, replicate_count, resolve_seed(seed))
        model_frame = load_model_frame(post)
        if data is not None and model_frame.match_dataset(data).schema.is_survey:
            raise UnsupportedCombinationError(
                "check does not take a survey design. Fit the model to this data, and use "
                "goodness_of_fit."
            )
        seed = resolve_seed(post.attrs["seed"] if seed is None else seed)
        return run_predictive_checks(model_frame, post, replicate_count, seed)


def run_predictive_checks(
    model_frame: ModelFrame, idata: xr.DataTree | None, replicate_count: int, seed: int
) -> Checks:
    """Run `check` on encoded data. If ``idata`` is None, run the prior predictive checks."""
    model_frame.require_support("check")
    bound_model = model_frame.bound_model
    rng = np.random.default_rng(seed)
    max_paired_features = (
        _MAX_PAIRED_WORDS if model_frame.encoder.open_vocabulary else _MAX_PAIRED_ITEMS
    )
    pair_count = min(max_paired_features, len(model_frame.encoder.occurrence_names)) ** 2 // 2
    values_per_replicate = (
        3 * bound_model.size * bound_model.k + 5 * len(bound_model.counts) + pair_count
    )
    require_memory(
        8 * replicate_count * values_per_replicate + 100 * bound_model.n_observations,
        "Checking",
        "Use fewer replicates",
    )
    if idata is None:
        draws = np.array([bound_model.draw_prior(rng) for _ in range(replicate_count)])
    else:
        draws = get_parameter_draws(idata, model_frame, replicate_count)
        draws = draws[np.arange(replicate_count) % len(draws)]
    if (
        idata is not None
        and "concentration" in idata["posterior"]
        and isinstance(bound_model, BoundLDA)
    ):
        bound_model = replace(
            bound_model, mixing=DirichletMixing(idata.attrs["weight_concentration"])
        )
    if idata is not None and model_frame.pymc_role == "likelihood":
        simulator, replicate_count = _load_stored_replicates(model_frame, idata)
    else:
        simulator = build_simulator(bound_model, draws, idata is not None)
    feature_indices = (
        bound_model.family.count_occurrences()[1]
        if isinstance(bound_model, BoundMixture)
        else np.arange(len(model_frame.encoder.names))
    )
    replicates = predictive_checks.compute_replicate_statistics(
        simulator, replicate_count, feature_indices, max_paired_features, rng
    )
    observed_scores = None
    if idata is not None and replicates.row_scores.size:
        uses_loo = not isinstance(bound_model, BoundLDA | FewSequenceHMM)
        observed_scores = (
            estimate_loo(idata, refit=False, subsample_draws=True).elpd_by_pattern
            if uses_loo
            else simulator[0].scores
        )
    return _evaluate_checks(
        model_frame, replicates, feature_indices, observed_scores, idata is not None
    )


def _load_stored_replicates(model_frame: ModelFrame, idata: xr.DataTree) -> tuple[Simulator, int]:
    """Return a simulator of the replicates stored for a user's PyMC model, and their number."""
    if "replicates" not in idata:
        raise UnsupportedCombinationError(
            "check needs data simulated from your own likelihood, and this pymc_model gave none. "
            "It needs an observed variable that PyMC can draw from, with at most 250,000 cells "
            "coded as in to_pymc, and no potential. Or use pymc.sample_posterior_predictive."
        )
    family = model_frame.bound_model.family
    tables = idata["replicates"]["observed"].values

    def summarize_replicate(index: int, rng: np.random.Generator) -> DataSummary:
        return DataSummary.from_occurrences(
            bind_dense_rows(family, tables[index]).count_occurrences()[0], np.ones(tables.shape[1])
        )

    observed_summary = DataSummary.from_occurrences(
        family.count_occurrences()[0], model_frame.bound_model.counts
    )
    return (observed_summary, summarize_replicate), len(tables)


def _evaluate_checks(
    model_frame: ModelFrame,
    replicates: Replicates,
    feature_indices: np.ndarray,
    observed_scores: np.ndarray | None,
    is_posterior: bool,
) -> Checks:
    """Compare the statistics of the data with those of the replicates.

    ``feature_indices`` maps each occurrence column to its feature. ``observed_scores`` holds the
    log probability of each unique row, or is None to skip the checks that need it.
    """
    names = np.array(model_frame.encoder.occurrence_names, object)
    is_count_data = isinstance(model_frame.encoder, CountEncoder)
    is_hmm = isinstance(model_frame.bound_model, BoundHMM)
    frequency_scores = standardize_columns(replicates.frequencies, 0.25)
    p_values = {"feature frequencies": compute_upper_tail(np.square(frequency_scores).sum(1))}
    # A variance offset of 1 keeps a chance co-occurrence of two rare features from ranking first.
    pair_scores = standardize_columns(replicates.covariances, 1.0)
    np.abs(pair_scores, out=pair_scores)
    if replicates.pairs.size:
        p_values["pairwise dependence"] = compute_upper_tail(pair_scores.max(1))
    if is_count_data or is_hmm:
        p_values["persistence" if is_hmm else "burstiness"] = min(
            2 * compute_upper_tail(replicates.repeats),
            2 * compute_upper_tail(-replicates.repeats),
            1,
        )
    elif observed_scores is not None and not model_frame.encoder.numeric:
        p_values["response patterns"] = compute_upper_tail(np.append(0, -replicates.pattern_excess))
    rows = pd.DataFrame({"id": [], "z": [], "flagged": []})
    if observed_scores is not None:
        p_values["worst rows"], rows = _check_worst_rows(model_frame, replicates, observed_scores)

    if is_posterior:
        advice = _ADVICE | _build_dependence_advice(
            model_frame, replicates, feature_indices, pair_scores[0], p_values
        )
    else:
        advice = dict.fromkeys(
            _ADVICE, "The prior finds the data surprising. Try another concentration."
        )
    table = _tabulate_checks(model_frame, p_values, advice)

    pairs, pair_names, correlations = _tabulate_pairs(replicates, names, pair_scores[0])
    statistics: dict[str, tuple[dict[str, Any], np.ndarray]] = {
        "feature_frequency": ({"feature": names}, replicates.frequencies.astype(np.int64)),
        "pair_correlation": ({"pair": pair_names}, correlations),
    }
    if is_count_data or is_hmm:
        scalar_name = "repeat_share"
        scalar_values = replicates.repeats
    else:
        scalar_name = "pattern_deviance_excess"
        scalar_values = np.append(0, -replicates.pattern_excess)
    if not np.isnan(scalar_values).any():
        statistics[scalar_name] = ({"statistic": [0]}, scalar_values[:, None])

    skipped_checks = []
    if model_frame.pymc_role == "likelihood":
        skipped_checks = ["worst rows"] if is_count_data else ["response patterns", "worst rows"]
    columns_per_feature = np.bincount(feature_indices)
    return Checks(
        table,
        pairs.sort_values("z", key=np.abs, ascending=False),
        rows.rename_axis("row").sort_values("z", kind="stable"),
        _build_datatree(statistics, "posterior_predictive" if is_posterior else "prior_predictive"),
        replicates.pairs.shape[1],
        int(columns_per_feature.sum() ** 2 - (columns_per_feature**2).sum()) // 2,
        skipped_checks,
    )


def _check_worst_rows(
    model_frame: ModelFrame, replicates: Replicates, observed_scores: np.ndarray
) -> tuple[float, pd.DataFrame]:
    """Return the p-value of the lowest z-score of a row, and a table of each row's z-score."""
    scores = np.vstack([observed_scores + _TIE_TOLERANCE, replicates.row_scores])
    has_weight = model_frame.bound_model.counts > 0
    replicate_count = len(replicates.row_scores)
    deviations = scores - replicates.row_scores.mean(0)
    sum_of_squares = replicates.row_scores.var(0) * replicate_count
    # The data is standardized by all replicates, and each replicate by the other replicates.
    variances = np.vstack(
        [
            sum_of_squares / replicate_count,
            (sum_of_squares - deviations[1:] ** 2) / (replicate_count - 1),
        ]
    )
    z = deviations / np.sqrt(np.maximum(variances, 0) + 0.01)
    min_z = z[:, has_weight].min(1)
    data_z = z[:1]
    if replicates.imputed_scores.size:  # each replicate is compared with its imputation of the data
        data_z = data_z + replicates.imputed_scores / np.sqrt(variances[0] + 0.01)
    is_as_extreme = min_z[1:] <= data_z[:, has_weight].min(1)
    p_value = float(1 + is_as_extreme.sum()) / (1 + replicate_count)
    row_z = model_frame.expand_rows(np.where(has_weight, data_z.mean(0), np.nan))
    threshold = np.quantile(min_z[1:], _SIGNIFICANCE_LEVEL, method="lower")
    return p_value, pd.DataFrame({"id": model_frame.ids, "z": row_z, "flagged": row_z < threshold})


def _build_dependence_advice(
    model_frame: ModelFrame,
    replicates: Replicates,
    feature_indices: np.ndarray,
    observed_pair_scores: np.ndarray,
    p_values: dict[str, float],
) -> dict[str, str]:
    """Return advice templates that name the most dependent pair, if it is of categorical items."""
    if (
        not replicates.pairs.size
        or not isinstance(model_frame.model, ItemMixture)
        or model_frame.encoder.open_vocabulary
    ):
        return {}
    worst_pair = replicates.pairs[:, observed_pair_scores.argmax()]
    items = [model_frame.encoder.features[index] for index in feature_indices[worst_pair]]
    if model_frame.encoder.numeric.keys() & items:
        return {}
    hint = format_dependence_advice(*items).replace("{", "{{").replace("}", "}}")
    has_failed = p_values["pairwise dependence"] <= _SIGNIFICANCE_LEVEL
    prefix = "The patterns' counts are not those of independent items. "
    return {
        "pairwise dependence": hint,
        "response patterns": prefix + ("Mend the pair above first." if has_failed else hint),
    }


def _tabulate_checks(
    model_frame: ModelFrame, p_values: dict[str, float], advice: dict[str, str]
) -> pd.DataFrame:
    """Return `Checks.table`, with the formatted ``advice`` template of each failed check."""
    table = pd.DataFrame({"p": p_values}).rename_axis("check")
    table["passed"] = table["p"] > _SIGNIFICANCE_LEVEL
    burstiness_advice = _BURSTINESS_ADVICE.get(
        "" if model_frame.pymc_role == "likelihood" else type(model_frame.model).__name__,
        "Let rows vary more within a cluster.",
    )
    table["advice"] = [
        "" if passed else advice[name].format(burstiness=burstiness_advice)
        for name, passed in table["passed"].items()
    ]
    return table


def _tabulate_pairs(
    replicates: Replicates, names: np.ndarray, observed_pair_scores: np.ndarray
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return a table of the highest-scoring pairs, their names and their correlations."""
    indices = np.sort(np.argsort(-observed_pair_scores, kind="stable")[:_MAX_LISTED_PAIRS])
    pair_names = names[replicates.pairs[0, indices]] + " & " + names[replicates.pairs[1, indices]]
    correlations = replicates.compute_correlations(indices)
    covariances = replicates.covariances[:, indices]
    columns = {"observed": correlations[0], "expected": correlations[1:].mean(0)}
    pairs = pd.DataFrame(columns, pd.Index(pair_names, name="pair"), dtype=float)
    pairs["z"] = (covariances[0] - covariances[1:].mean(0)) / np.sqrt(covariances[1:].var(0) + 1.0)
    return pairs, pair_names, correlations


def _build_datatree(
    statistics: dict[str, tuple[dict[str, Any], np.ndarray]], group: str
) -> xr.DataTree:
    """Store row 0 of each statistic in ``observed_data``, and the other rows in ``group``."""
    observed = {}
    simulated = {}
    for name, (coords, values) in statistics.items():
        draw_coords = {"chain": [0], "draw": np.arange(len(values) - 1)} | coords
        observed[name] = xr.DataArray(values[0], coords, list(coords))
        simulated[name] = xr.DataArray(values[None, 1:], draw_coords, list(draw_coords))
    groups = {"observed_data": xr.Dataset(observed), group: xr.Dataset(simulated)}
    return xr.DataTree.from_dict(groups)
