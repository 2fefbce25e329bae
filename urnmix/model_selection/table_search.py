"""The search for K on a table, which enumerates every K from the smallest to past the choice."""

from urnmix.errors import DataError
from urnmix.inference.em.options import is_costly, should_use_threads
from urnmix.model_selection.coarse_search import K_GRID, compute_max_k
from urnmix.model_selection.comparison import Comparison
from urnmix.model_selection.selection_rule import get_criterion_column, recommend_table_k
from urnmix.results.recommendation import Recommendation
from urnmix.results.sweep import Sweep

SECONDARY_REFIT_COUNT = 5  # for each K other than the recommended one
_OVERSHOOT = 2  # the number of K values that are fitted beyond the choice
_MAX_CONSECUTIVE_K = 12  # above this, a model whose fits are slow advances along the grid
_MAX_PYMC_K_COUNT = 8  # each K of a user's PyMC model is compiled separately


def search_table(comparison: Comparison, ks: list[int] | None) -> Sweep:
    """Compare ``ks``, or enumerate K if it is None."""
    comparison.add_fits(ks or [comparison.min_k])
    # The criterion needs only point fits, so it sets the range before anything is sampled.
    while not ks and (new_ks := _list_next_ks(comparison, _find_criterion_k(comparison))):
        comparison.add_fits(new_ks)
    comparison.choose_scoring_method([] if ks else list(comparison.fits))
    comparison.score_fits(_find_criterion_k(comparison))
    completed_ks = set[int]()
    while (recommendation := _recommend_k(comparison)).k not in completed_ks:
        if not ks and (new_ks := _list_next_ks(comparison, recommendation.k)):
            comparison.add_fits(new_ks)
            comparison.score_fits()
        else:
            comparison.complete_k(recommendation.k)
            completed_ks.add(recommendation.k)
    if ks or not should_use_threads(comparison.bind_model(max(comparison.fits))):
        comparison.add_refits(list(comparison.fits), SECONDARY_REFIT_COUNT)
    return comparison.build_sweep(_recommend_k(comparison))


def _recommend_k(comparison: Comparison) -> Recommendation:
    baseline = float(comparison.baseline.sum()) if len(comparison.fits) > 1 else 0.0
    return recommend_table_k(
        comparison.pointwise, comparison.build_table(), baseline, comparison.min_k
    )


def _find_criterion_k(comparison: Comparison) -> int:
    """Return the identified K with the best criterion, or the smallest K if there is none."""
    table = comparison.build_table()
    criterion = get_criterion_column(table)
    if criterion is None or not table["identified"].any():
        return min(comparison.fits)
    return int(table.loc[table["identified"], criterion].idxmin())


def _list_next_ks(comparison: Comparison, best_k: int) -> list[int]:
    """Return the K to fit next, so that the range extends past ``best_k`` and has its neighbors."""
    ks = list(comparison.fits)
    is_pymc_model = comparison.options.bind_pymc_model is not None
    max_k = compute_max_k(comparison.bind_model(ks[0]).rows.n_observations)  # type: ignore[attr-defined]
    if is_pymc_model:
        max_k = min(max_k, comparison.min_k + _MAX_PYMC_K_COUNT - 1)
    needs_more = sum(k > best_k for k in ks) < (1 if is_pymc_model else _OVERSHOOT)
    if needs_more and ks[-1] < max_k and comparison.metrics[ks[-1]]["identified"]:
        next_k = ks[-1] + 1
        if next_k > _MAX_CONSECUTIVE_K and is_costly(comparison.bind_model(ks[-1])):
            next_k = min([max_k, *(k for k in K_GRID if k >= next_k)])
        try:
            comparison.bind_model(next_k)
        except DataError:  # this K exceeds the available memory or the model's limit
            return []
        return [next_k]
    return [k for k in (best_k - 1, best_k + 1) if ks[0] < k < ks[-1] and k not in ks]
