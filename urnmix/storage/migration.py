"""Migration of the fields of a result from an older file format to the current one."""

from typing import Any

import numpy as np

from urnmix.model_selection.selection_rule import is_settled, recommend_text_k, tabulate_gains
from urnmix.results.frame_migration import migrate_model_settings
from urnmix.results.mixture_fit import MixtureFit
from urnmix.results.recommendation import Recommendation

type Fields = dict[str, Any]

# Fields of format 1 that held no information about the result, and that are no longer read.
_DROPPED_FIELDS = {("KMeansFit", "estimate"), ("TopicFit", "estimate"), ("Description", "kind")}


def migrate_fields(kind: str, fields: Fields, version: int) -> tuple[str, Fields]:
    """Return the current class name and fields of a ``kind`` saved in format ``version``."""
    if version <= 4 and kind == "Model":
        return kind, migrate_model_settings(fields)
    if version <= 4 and "problem" in fields:
        fields = {"model_frame" if name == "problem" else name: fields[name] for name in fields}
    if version == 1:
        fields = {
            name: value for name, value in fields.items() if (kind, name) not in _DROPPED_FIELDS
        }
        if kind == "Checks":
            fields = _add_pair_counts(fields)
        elif kind == "Sweep":
            fields = _add_recommendation(fields)
        elif kind == "Fit":
            kind = "MixtureFit"
    if version <= 2 and kind == "Description":
        # `crosstab` computed its intervals from `label_draws`, which was empty for topic models.
        fields = dict(fields)
        fields["divided"] = not len(fields.pop("label_draws"))
    if version <= 4 and kind == "Sweep":
        fields = _update_sweep_table(fields)
    if version <= 4 and kind == "MergedFit":
        fields = dict(fields)
        joined = fields.pop("joined")
        names = fields.pop("names")
        source = MixtureFit(**fields, names=fields["model_frame"].model.cluster_names)
        fields = {"source": source, "joined": joined, "names": names}
    return kind, fields


def _update_sweep_table(fields: Fields) -> Fields:
    """Add the gains in elpd, and reverse the entropy, which was 0 for certain memberships."""
    table = fields["table"].join(tabulate_gains(fields["pointwise"]))
    if "entropy" in table:
        table["entropy"] = 1 - table["entropy"]
    return fields | {"table": table}


def _add_pair_counts(fields: Fields) -> Fields:
    # Format 1 examined the pairs of up to 30 features. It did not record which features belong to
    # the same item, so those count as pairs too.
    pair_count = len(fields["pairs"])
    feature_count = fields["tree"]["observed_data"].sizes["feature"]
    max_pairs = pair_count if feature_count <= 30 else feature_count * (feature_count - 1) // 2
    return fields | {"n_pairs": pair_count, "n_possible_pairs": max_pairs}


def _add_recommendation(fields: Fields) -> Fields:
    """Add a recommendation to the fields of a sweep in format 1.

    It keeps the K that format 1 chose, because the tables saved with the sweep describe that K.
    """
    pointwise = fields["pointwise"]
    fits = fields["fits"]
    identified = [not fit.model_frame.unidentified_parameter_count for fit in fits.values()]
    table = fields["table"].assign(identified=identified, recurrence=np.nan)
    settled = is_settled(pointwise, table["recurrence"], False)
    recommendation = recommend_text_k(
        pointwise, table, settled, lambda: pointwise.iloc[:, 0].to_numpy() - 1e-6
    )[0]._replace(criterion="")

    def is_clearly_better(k: int, other_k: int) -> bool:
        gains = (pointwise[k] - pointwise[other_k]).to_numpy()
        return bool(gains.sum() > 2 * np.sqrt(len(gains) * gains.var()) + 1e-9)

    trusted_ks = list(table.index[table["trusted"]])
    if trusted_ks and not (trusted_ks == [1] and any(is_clearly_better(k, 1) for k in table.index)):
        max_elpd_k = table.loc[trusted_ks, "elpd"].idxmax()
        saved_k = int(next(k for k in trusted_ks if not is_clearly_better(max_elpd_k, k)))
        if saved_k != recommendation.k:
            recommendation = Recommendation(saved_k, "earlier", recommendation.predictive_k)
    method = fields["method"] if fields["method"] == "LOO" else fields["method"].lower()
    return fields | {
        "table": table,
        "method": method,
        "recommendation": recommendation,
        "refits": {},
    }
