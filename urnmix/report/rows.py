"""The compressed per-row data of the report: ids, texts and cluster assignments."""

import base64
import gzip
import json
from typing import Any

import numpy as np
from scipy.stats import rankdata

from urnmix.data.dataset import Dataset
from urnmix.postestimation.description_result import format_row_text
from urnmix.preprocessing.binning import Axis
from urnmix.results.cluster_result import ClusterResult

MAX_TEXTS = 50_000
MAX_CHARACTERS = 60_000_000


def pack_rows(
    clusterings: dict[int, ClusterResult],
    dataset: Dataset | None,
    axes: list[Axis],
    example_rows: list[int],
) -> str:
    """Return the per-row data as gzipped, base64-encoded JSON.

    Every row has its id and its cluster at each K. `_select_texts` limits which have their text.
    """
    first_clustering = next(iter(clusterings.values()))
    frequency = first_clustering.model_frame.data.frequency
    has_ids = dataset is not None and not dataset.schema.positional
    ids = dataset.ids if dataset is not None and has_ids else first_clustering.model_frame.ids
    rows = {
        "ids": list(map(str, ids)),
        "texts": _select_texts(first_clustering, dataset, example_rows),
        "times": frequency.tolist() if (frequency != 1).any() else None,
        "columns": [axis.codes.tolist() for axis in axes],
        "places": {k: _build_assignments(clustering) for k, clustering in clusterings.items()},
    }
    text = json.dumps(rows, ensure_ascii=False, separators=(",", ":"))
    compressed = gzip.compress(text.encode("utf-8", "backslashreplace"), 4, mtime=0)
    return base64.b64encode(compressed).decode()


def _select_texts(
    clustering: ClusterResult, dataset: Dataset | None, example_rows: list[int]
) -> list[str | None]:
    """Return the full text of ``example_rows`` and of random rows up to the limits; else None."""
    texts: list[str | None] = [None] * len(clustering.labels)
    character_count = 0
    random_rows = np.random.default_rng(0).permutation(len(texts))[:MAX_TEXTS]
    for index, row in enumerate(dict.fromkeys([*example_rows, *random_rows.tolist()])):
        if index >= len(example_rows) and (character_count > MAX_CHARACTERS or index >= MAX_TEXTS):
            break
        text = format_row_text(clustering, dataset, row, None)
        texts[row] = text
        character_count += len(text)
    return texts


def _build_assignments(clustering: ClusterResult) -> dict[str, Any]:
    """Return each row's cluster and scores. Probability and support are in percent."""

    def round_to_integers(values: np.ndarray) -> list[int]:
        return np.rint(values).astype(int).tolist()

    recurrence = clustering.recurrence
    ranks = rankdata(np.nan_to_num(clustering.compute_typicality()))
    return {
        "cluster": clustering.labels.tolist(),
        "probability": round_to_integers(100 * clustering.memberships.max(1)),
        "typicality": round_to_integers(999 * ranks / len(ranks)),
        "support": recurrence and round_to_integers(100 * recurrence.support),
        "rival": recurrence and recurrence.runner_up.tolist(),
    }
