"""Standard errors of sums of pointwise scores, under the survey design if there is one.

A table of weighted pointwise scores stores the design in its index, which column selection and
serialization preserve.
"""

import numpy as np
import pandas as pd

from urnmix.inference.sampling_design import SamplingDesign
from urnmix.inference.unique_rows import UniqueRows


def build_design_index(unique_rows: UniqueRows, observations: np.ndarray) -> pd.Index | None:
    """Return the index for scores of the unique rows ``observations``; None without a design."""
    if unique_rows.survey_weights is None:
        return None
    levels = {
        "observation": np.arange(len(observations)),
        "survey_weight": unique_rows.survey_weights[observations],
    }
    if unique_rows.stratum_index is not None:
        levels["stratum"] = unique_rows.stratum_index[observations]
    if unique_rows.sampling_unit_index is not None:
        levels["sampling_unit"] = unique_rows.sampling_unit_index[observations]
    return pd.MultiIndex.from_frame(pd.DataFrame(levels))


def compute_score_covariance(scores: pd.DataFrame) -> np.ndarray:
    """Return the covariance (columns, columns) of the totals of pointwise scores."""
    levels = {
        name: scores.index.get_level_values(name).to_numpy()
        for name in ("survey_weight", "sampling_unit", "stratum")
        if name in scores.index.names
    }
    counts = np.ones(len(scores))
    values = scores.to_numpy(float)
    weights = levels.get("survey_weight", counts)
    centered = values - np.outer(weights / weights.sum(), values.sum(0))
    design = SamplingDesign(levels.get("sampling_unit"), levels.get("stratum"))
    return design.compute_total_covariance([(slice(None), centered)], counts)


def compute_difference_errors(scores: pd.DataFrame) -> np.ndarray:
    """Return the standard errors (columns, columns) of the differences between the totals."""
    covariance = compute_score_covariance(scores.sub(scores.iloc[:, 0], axis=0))
    if not {"sampling_unit", "stratum"} & set(scores.index.names):
        covariance *= len(scores) / max(len(scores) - 1, 1)  # as in `arviz.compare`
    variances = covariance.diagonal()
    return np.sqrt(np.maximum(variances[:, None] + variances - 2 * covariance, 0))
