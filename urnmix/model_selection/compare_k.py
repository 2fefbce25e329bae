"""`compare_k`: fit, sample and score a model at several K."""

import warnings
from collections.abc import Iterable
from dataclasses import asdict, replace
from functools import cache
from typing import Any

import numpy as np

from urnmix.data.dataset import Data
from urnmix.errors import (
    ConvergenceWarning,
    DataWarning,
    InvalidArgumentError,
    format_names,
    validate_choice,
    validate_integer,
)
from urnmix.fitting.execution_context import use_execution_context
from urnmix.fitting.pymc_spec import PyMCSpec, bind_pymc_argument
from urnmix.fitting.sample import resolve_sampler, validate_sampler_options
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.hmm.bound_hmm import FewSequenceHMM
from urnmix.inference.mcmc.chains import DEFAULT_MEMORY_BYTES, SAMPLER_NAMES
from urnmix.model_selection.checkpoint import Checkpoint
from urnmix.model_selection.coarse_search import SCAN_FOLD_COUNT
from urnmix.model_selection.comparison import Comparison
from urnmix.model_selection.k_evidence import has_collapsed_k_sampler
from urnmix.model_selection.scoring import ScoringOptions, is_text
from urnmix.model_selection.shared_prior import choose_pilot_k, estimate_shared_prior
from urnmix.model_selection.table_search import search_table
from urnmix.model_selection.text_search import search_text
from urnmix.results.sweep import Sweep
from urnmix.specifications.capabilities import find_restriction
from urnmix.specifications.family_model import FamilyModel
from urnmix.specifications.mixture_model import MixtureModel
from urnmix.specifications.model import GenerativeModel, Model, require_model
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.memory import require_memory


def compare_k(
    model: GenerativeModel,
    data: Data,
    ks: Iterable[int] | None = None,
    *,
    sampler: str = "auto",
    draws: int = 1000,
    tune: int = 400,
    chains: int = 4,
    effort: str = "normal",
    bootstrap: int | None = None,
    k_posterior: bool = True,
    folds: int = 0,
    lrt: int = 0,
    memory: float | None = None,
    checkpoint: Any = None,
    pymc_model: Any = None,
    weights: Any = None,
    covariates: Any = None,
    seed: int | None = None,
    jobs: int | None = None,
    client: Any = None,
    progress: bool | None = None,
) -> Sweep:
    """Compare numbers of clusters, and recommend one.

    Parameters
    ----------
    model : Model
        Its ``k`` is ignored. Clusters with keywords, known labels or cluster-specific priors are
        in every model, and K counts them together with the free ones. A concentration of "auto"
        is learned once for all the fits, and is sampled in each posterior.
    data : Dataset, DataFrame, array or sparse matrix
    ks : iterable of int, optional
        Each is fitted and sampled. By default a table gets every K from 1 to two past the choice.
        Text is scanned by cross-validated EM, and only the K near its choice are fitted.
    sampler : {"auto", "nuts", "blocked", "gibbs", "tempered", "none"}
        With "none", nothing is sampled, and elpd comes from cross-validating the MAP. LDA is
        scored by document completion, and sampled only if a sampler is named.
    bootstrap : int, optional
        The number of refits for `stability` at each K; 0 for none. By default the recommended K
        gets 20, or 10 if they are slow, and the others at most 5.
    k_posterior : bool
        Whether to add P(K | data) for a mixture that is sampled, as in `posterior_k`.
    folds : int
        If positive, add the K-fold score of the MAP.
    lrt : int
        If positive, add a bootstrap likelihood-ratio test of each K against the one before it,
        with this many replicates.
    memory : float, optional
        The bytes of draws to keep, for all K together. By default each posterior is diagnosed
        and scored on all draws, and then thinned to a few megabytes or a few hundred draws.
    checkpoint : path, optional
        A directory in which each K is saved when it finishes. The same call then resumes from
        it; a call with other data or settings raises an error.
    pymc_model : function, optional
        It takes K and the data, and returns a custom PyMC model; see `sample`. Each K is fitted,
        sampled and scored by LOO, and refitted if ``folds`` or ``bootstrap`` requires it. A
        function of K alone cannot be refitted. With no ``ks``, K increases until prediction stops
        improving.
    draws, tune, chains, effort, weights, covariates, seed, jobs, client, progress
        As in `sample`.

    Returns
    -------
    Sweep
        Print it for the recommendation and the table. ``best_k`` is the recommended K.

    References
    ----------
    Vehtari, Gelman and Gabry (2017), Practical Bayesian model evaluation using leave-one-out cross-
    validation and WAIC.
    Nylund, Asparouhov and Muthén (2007), Deciding on the number of classes.
    Holmes, Harris and Quince (2012), Dirichlet multinomial mixtures.

    Examples
    --------
    >>> rows = [[9, 0, 1], [0, 9, 1]] * 20
    >>> sweep = um.compare_k(um.MultinomialMixture(1), rows, seed=1)
    >>> sweep.best_k, sweep.recommendation.situation
    (2, 'settled')
    """
    ks = _validate_ks(ks)
    validate_choice("sampler", sampler, ["auto", *SAMPLER_NAMES, "none"])
    memory_limit = 2 * DEFAULT_MEMORY_BYTES if memory is None else memory
    sampler_options = validate_sampler_options(
        sampler.replace("none", "auto"), draws, tune, chains, 0.8, memory_limit, effort
    )
    sampler_options = replace(
        sampler_options, every_draw=pymc_model is not None, tempering_budget=0
    )
    operations = {
        "compare_k": True,
        "lrt=": lrt,
        "folds=": folds,
        "bootstrap=": bootstrap,
        'sampler="none"': sampler == "none",
        "sampler= in compare_k": sampler in SAMPLER_NAMES,
    }
    used_operations = [name for name, is_used in operations.items() if is_used]
    require_model(model, *used_operations)
    if pymc_model is not None:
        _validate_pymc_arguments(pymc_model, sampler, checkpoint, client)
        bootstrap = bootstrap or 0
    extra_settings = {
        "bootstrap": None if bootstrap is None else validate_integer("bootstrap", bootstrap, 0),
        "folds": validate_integer("folds", folds, 2) if folds else 0,
        "lrt": validate_integer("lrt", lrt, 0),
        "k_posterior": k_posterior,
    }
    settings = (
        asdict(sampler_options) | extra_settings | {"sampler": sampler, "ks": ks, "memory": memory}
    )
    with use_execution_context(jobs, progress, client):
        model_frame, pymc_spec = _encode_data(model, pymc_model, data, weights, covariates)
        model_frame.require_support(*used_operations, *(pymc_spec.traits if pymc_spec else ()))
        min_k = model_frame.min_k
        ks = settings["ks"] = _drop_small_ks(ks, min_k)
        _require_scoring_memory(model_frame)
        settings["model"] = {
            name: value for name, value in model.to_settings().items() if name != "k"
        }
        has_shared_prior = isinstance(model, FamilyModel)  # LDA learns priors by K, and has no LOO
        should_sample = sampler != "none" if has_shared_prior else sampler in SAMPLER_NAMES
        options = ScoringOptions(
            sampler_options if should_sample and not model_frame.is_survey else None,
            folds,
            lrt,
            effort,
            should_thin=memory is None,
            seed=0,
        )
        has_text = pymc_spec is None and is_text(model_frame)
        if has_text and not ks and model_frame.bound_model.n_observations < SCAN_FOLD_COUNT:
            ks = list(range(min_k, max(model_frame.bound_model.n_observations, min_k) + 1))
        pilot_frame = model_frame.with_k(choose_pilot_k(model_frame, ks))
        largest_frame = model_frame.with_k(ks[-1]) if ks else pilot_frame
        _validate_scoring_options(model, largest_frame.bound_model, options, ks is None)
        is_restricted = find_restriction(["posterior_k", *model_frame.traits]) is not None
        if is_restricted or pymc_spec is not None:
            settings["k_posterior"] = False
        elif k_posterior and not has_collapsed_k_sampler(model_frame):
            options = replace(options, needs_evidence=True)
        checkpoint_store = Checkpoint(checkpoint, model_frame, settings, seed)
        settings["seed"] = checkpoint_store.seed
        options = replace(options, seed=checkpoint_store.seed)
        if pymc_spec is not None:
            bind_k = cache(lambda k: pymc_spec.bind_data(model_frame.with_k(k)))
            options = replace(options, bind_pymc_model=bind_k)
        elif has_shared_prior:
            model_frame = estimate_shared_prior(pilot_frame)
        comparison = Comparison(model_frame, options, bootstrap, checkpoint_store, settings)
        sweep = search_text(comparison, ks) if has_text else search_table(comparison, ks)
    if problem := sweep.table.loc[sweep.best_k, "problem"]:
        message = f"Cannot be trusted: the fit at the recommended K={sweep.best_k} ({problem})."
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return sweep


def _validate_ks(ks: Iterable[int] | None) -> list[int] | None:
    """Return the distinct values of ``ks`` in ascending order, or None if it is None."""
    if ks is None:
        return None
    sorted_ks = sorted({validate_integer("Each K", k) for k in ks}) if np.iterable(ks) else []
    if not sorted_ks:
        raise InvalidArgumentError(
            "ks must list the numbers of clusters, as in range(1, 9), or be omitted."
        )
    return sorted_ks


def _require_scoring_memory(model_frame: ModelFrame) -> None:
    """Raise if the frequencies expand to more observations than can be scored in memory."""
    count = model_frame.data.frequency.sum()
    if count > len(model_frame.ids):
        subject = f"Scoring each of the {count:,.0f} observations that the frequencies count"
        require_memory(100 * count, subject, "Compare the bic of fit_em, or use a subsample")


def _validate_scoring_options(
    model: Model, largest_model: BoundModel, options: ScoringOptions, is_scanning: bool
) -> None:
    """Raise for an unsupported sampler or too many folds, before any fit starts."""
    sampler_options = options.sampler_options
    if sampler_options is not None and not (is_scanning and sampler_options.sampler == "auto"):
        bound_model = replace(largest_model, k=2) if is_scanning else largest_model
        resolve_sampler(bound_model, type(model).__name__, sampler_options)
    if options.folds > largest_model.n_observations and not isinstance(
        largest_model, FewSequenceHMM
    ):
        raise InvalidArgumentError(f"There are too few rows for {options.folds} folds.")


def _validate_pymc_arguments(pymc_model: Any, sampler: str, checkpoint: Any, client: Any) -> None:
    if (
        isinstance(pymc_model, type)
        or not callable(pymc_model)
        or hasattr(pymc_model, "named_vars")
    ):
        raise InvalidArgumentError(
            "In compare_k, pymc_model is a function that takes K and the data, and returns a model."
        )
    is_used = {
        "checkpoint": checkpoint,
        "client": client,
        "sampler": sampler in ("blocked", "gibbs", "tempered"),
    }
    if names := [name for name in is_used if is_used[name]]:
        raise InvalidArgumentError(
            f"A pymc_model is sampled by NUTS in this process. Omit {format_names(names)}."
        )


def _encode_data(
    model: Model, pymc_model: Any, data: Any, weights: Any, covariates: Any
) -> tuple[ModelFrame, PyMCSpec | None]:
    """Encode the data at a K large enough for its known labels, regardless of ``model.k``."""
    if isinstance(model, MixtureModel):
        model = model.prepare_for_any_k(data)
    if pymc_model is None:
        return model.encode_data(data, weights, covariates), None
    pymc_spec, model_frame = bind_pymc_argument(model, pymc_model, data, weights, covariates)
    return model_frame, pymc_spec


def _drop_small_ks(ks: list[int] | None, min_k: int) -> list[int] | None:
    """Return ``ks`` without the values below ``min_k``, which the named clusters require."""
    if ks is None or ks[0] >= min_k:
        return ks
    cause = f"Keywords, known labels or priors tie {min_k} clusters to names"
    if ks[-1] < min_k:
        raise InvalidArgumentError(f"{cause}, so ks needs a K of at least {min_k}.")
    warnings.warn(f"{cause}, so K starts at {min_k}.", DataWarning, stacklevel=3)
    return [k for k in ks if k >= min_k]
