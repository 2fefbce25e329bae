"""The sentences about a model's input that are printed with its results."""

import numpy as np

from urnmix.specifications.model_frame import ModelFrame


def describe_inputs(model_frame: ModelFrame) -> list[str]:
    """Return what a reader must know of the encoding, the design, the groups and the labels."""
    lines = model_frame.encoder.describe_encoding() + _describe_design(model_frame)
    if group_names := model_frame.encoder.group_names:
        line = f"Each of the {len(group_names):,} groups has its own weights"
        if factor_count := sum(map(len, model_frame.learned.group_features)):
            line += f", and {factor_count:,} factors divide out their own wording"
        lines.append(f"{line}.")
    data = model_frame.data
    if data.known_labels is not None:
        lines.append(f"{data.counts[data.known_labels >= 0].sum():,.0f} rows have known labels.")
    return lines


def describe_identification(model_frame: ModelFrame) -> list[str]:
    """Return a warning if the data do not identify the model, and otherwise nothing."""
    if not (unidentified_count := model_frame.unidentified_parameter_count):
        return []
    free_count = model_frame.bound_model.n_free
    return [
        f"The data do not identify {model_frame.model.k} clusters: the model has {free_count} free "
        f"parameters, and these features can determine only {free_count - unidentified_count}. "
        "Other weights and probabilities fit exactly as well, so the prior or the seed chose "
        "these. Use fewer clusters or more features."
    ]


def _describe_design(model_frame: ModelFrame) -> list[str]:
    lines = []
    counts, weights = model_frame.data.counts, model_frame.data.survey_weights
    if weights is not None and model_frame.encoder.schema.get_column("survey weight"):
        effective_count = (counts @ weights) ** 2 / (counts @ weights**2)
        lines.append(
            f"With their survey weights, the rows say about as much as {effective_count:,.0f} "
            "unweighted ones."
        )
    design = model_frame.bound_model.sampling_design
    stratum_sizes = np.bincount(*design.tabulate_units(counts))
    parts = []
    if design.units is not None:
        parts.append(f"{stratum_sizes.sum():,.0f} sampling units")
    if design.strata is not None:
        parts.append(f"{np.count_nonzero(stratum_sizes):,} strata")
    if parts:
        lines.append(f"The survey design has {' in '.join(parts)}.")
    if design.strata is not None and (count := np.count_nonzero(stratum_sizes == 1)):
        lines.append(
            f"{count:,} stratum(s) have a single sampling unit, which is compared with the "
            "overall mean."
        )
    return lines
