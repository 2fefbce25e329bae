"""The prior that the models of all K share."""

from dataclasses import replace

from urnmix.model_selection.scoring import is_text
from urnmix.specifications.model_frame import ModelFrame

# The largest K at which the prior is learned, for a scan of text and for any table.
_MAX_TEXT_PILOT_K = 32
_MAX_TABLE_PILOT_K = 8
_ROWS_PER_PILOT_CLUSTER = 20


def choose_pilot_k(model_frame: ModelFrame, ks: list[int] | None = None) -> int:
    """Return the K at which the prior is learned. For a table it does not depend on ``ks``."""
    has_text = is_text(model_frame)
    if ks and has_text:
        return ks[-1]
    max_k = _MAX_TEXT_PILOT_K if has_text else _MAX_TABLE_PILOT_K
    return max(min(len(model_frame.ids) // _ROWS_PER_PILOT_CLUSTER, max_k), model_frame.min_k + 1)


def estimate_shared_prior(pilot_frame: ModelFrame) -> ModelFrame:
    """Learn the family's prior, which all K share. That of groups is learned by K."""
    learned = replace(pilot_frame, auto_priors=pilot_frame.auto_priors & {"concentration"})
    return replace(learned.estimate_priors(), auto_priors=pilot_frame.auto_priors)
