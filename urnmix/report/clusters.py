"""The report's cluster cards and feature table for one K."""

from dataclasses import replace
from typing import Any

import numpy as np

from urnmix.postestimation.description_result import Description, build_description
from urnmix.preprocessing.encoders import FeatureEncoder
from urnmix.report.disclosure import (
    find_disclosable_features,
    find_sparse_items,
    find_suppressed_clusters,
)
from urnmix.report.intervals import compute_fit_intervals
from urnmix.report.numbers import extract_estimates, to_json_numbers
from urnmix.results.cluster_result import ClusterResult

_CARD_FEATURE_COUNT = 10  # features listed on a cluster's card
_HIGHLIGHTED_FEATURE_COUNT = 40  # features highlighted in a cluster's documents
_COMPARED_WORD_COUNT = 60  # the approximate number of rows in the word table
_EXAMPLE_COUNT = 2  # example rows of each kind for each cluster


def build_cluster_section(clustering: ClusterResult, documents: bool) -> dict[str, Any]:
    """Return the cluster cards, the feature-by-cluster table, and the group-specific words.

    If ``documents`` is false, the rules of `urnmix.report.disclosure` are applied.
    """
    feature_mask = None if documents else find_disclosable_features(clustering)
    example_count = _EXAMPLE_COUNT if documents else 0
    description = build_description(
        clustering, None, (), _HIGHLIGHTED_FEATURE_COUNT, example_count, 0, feature_mask
    )
    bounds = compute_fit_intervals(clustering)
    if bounds is not None:
        description.clusters[["weight_low", "weight_high"]] = bounds[:, :, 0].T
        description.profiles[["low", "high"]] = bounds[:, :, 1:].reshape(2, -1).T
    is_suppressed = find_suppressed_clusters(clustering, documents)
    suppressed_names = np.array(clustering.names)[is_suppressed]
    description = replace(
        description,
        features=description.features[~description.features["cluster"].isin(suppressed_names)],
    )
    weights = extract_estimates(description.clusters, "weight", "weight_")
    recurrence = to_json_numbers(
        description.clusters.get("recurrence", np.full(len(weights), np.nan))
    )
    cards = [
        {
            "share": weights[index],
            "recurrence": recurrence[index],
            "empty": bool(clustering.sizes[index] == 0),
            "suppressed": bool(is_suppressed[index]),
        }
        | _build_card(description, name, documents)
        for index, name in enumerate(clustering.names)
    ]
    encoder = clustering.model_frame.encoder
    if encoder.open_vocabulary:
        table = _build_word_table(clustering, cards)
    else:
        table = _build_item_table(encoder, description, feature_mask)
    sparse_items = {} if documents else find_sparse_items(clustering)
    for row in table:
        key = "cells" if "cells" in row else "means"
        is_hidden = is_suppressed | sparse_items.get(row["item"], False)
        row[key] = [None if hidden else cell for cell, hidden in zip(row[key], is_hidden)]
    group_words = (
        description.wording.groupby("group", sort=False)
        .head(_CARD_FEATURE_COUNT)
        .groupby("group")["feature"]
    )
    wording = group_words.agg(", ".join).head(_COMPARED_WORD_COUNT).items() if documents else ()
    return {"clusters": cards, "table": table, "wording": list(wording)}


def _build_card(description: Description, name: str, documents: bool) -> dict[str, Any]:
    ranking = "separating" if description.top(name) else "probable"
    features = description.features[
        (description.features["cluster"] == name) & (description.features["ranking"] == ranking)
    ]
    rows = description.rows[description.rows["cluster"] == name]
    feature_count = _HIGHLIGHTED_FEATURE_COUNT if documents else _CARD_FEATURE_COUNT
    return {
        "name": name,
        "features": features["feature"].head(feature_count).tolist(),
        "separating": description.format_separating(name)[:_CARD_FEATURE_COUNT],
        "chances": extract_estimates(features.head(_CARD_FEATURE_COUNT), "probability"),
        "common": description.top(name, ranking="probable")[:_CARD_FEATURE_COUNT],
        **{
            kind: rows.loc[rows["kind"] == kind, "row"].tolist()
            for kind in ("typical", "borderline")
        },
    }


def _build_word_table(
    clustering: ClusterResult, cards: list[dict[str, Any]]
) -> list[dict[str, Any]]:
    words_per_cluster = int(np.clip(_COMPARED_WORD_COUNT // len(cards), 2, _CARD_FEATURE_COUNT))
    words = dict.fromkeys(word for card in cards for word in card["features"][:words_per_cluster])
    word_indices = {
        word: index for index, word in enumerate(clustering.model_frame.encoder.display_names)
    }
    return [
        {
            "item": word,
            "cells": to_json_numbers(clustering.feature_probabilities[:, [word_indices[word]]]),
        }
        for word in words
    ]


def _build_item_table(
    encoder: FeatureEncoder, description: Description, feature_mask: np.ndarray | None
) -> list[dict[str, Any]]:
    cells = extract_estimates(description.profiles, "probability")
    feature_count = len(encoder.display_names)
    table = []
    for index, (item, level) in enumerate(_list_item_levels(encoder)):
        row = {"item": item, "label": encoder.schema.labels.get(item)}
        if item in description.means and level == encoder.levels[encoder.features.index(item)][0]:
            means = description.means.filter([item, f"{item} (sd)"])
            table.append(row | {"means": means.to_numpy().tolist()})
        if feature_mask is None or feature_mask[index]:
            table.append(row | {"level": level, "cells": cells[index::feature_count]})
    return table


def _list_item_levels(encoder: FeatureEncoder) -> list[tuple[str, str]]:
    """Return the (item, level) pair of each displayed feature."""
    items = list(zip(encoder.features, encoder.levels))
    if len(encoder.display_names) == len(items):
        return [(item, levels[-1]) for item, levels in items]
    return [(item, level) for item, levels in items for level in levels]
