"""A recommended number of clusters."""

from typing import Literal, NamedTuple

type Situation = Literal["settled", "tapering", "resolution", "unidentified", "given", "earlier"]


class Recommendation(NamedTuple):
    """A recommended number of clusters, and the basis of the recommendation.

    Attributes
    ----------
    situation : str
        "settled" if the gain in prediction ends at K. "tapering" if it continues in small steps,
        and "resolution" if it does so on text, or if the clusters of text do not recur.
        "unidentified" if a larger K scores better, but the features cannot identify it. "given" if
        only one K was tried. "earlier" if an earlier release chose K, by a different rule.
    predictive_k : int
        The smallest K such that no larger K predicts clearly better.
    coarser, finer : int or None
        A smaller and a larger K that are also worth inspecting.
    criterion : str
        The column of the table that decided: "elpd", "bic", "laplace" or "utility". It is empty if
        there was no choice, and in a sweep that an earlier release saved.
    """

    k: int
    situation: Situation
    predictive_k: int
    coarser: int | None = None
    finer: int | None = None
    criterion: str = ""
