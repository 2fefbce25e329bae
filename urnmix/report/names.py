"""The names.json file of cluster names, which the report exports."""

import hashlib
import json
from pathlib import Path
from typing import Any

from urnmix.errors import InvalidDataError
from urnmix.results.cluster_result import ClusterResult
from urnmix.results.naming import as_cluster_result, name_clusters
from urnmix.results.sweep import Sweep


def hash_labels(clustering: ClusterResult) -> str:
    """Return a digest of the row labels, which identifies a partition regardless of its names."""
    return hashlib.sha256(clustering.labels.astype("<i4").tobytes()).hexdigest()[:16]


def apply_exported_names(path: Path, result: Any) -> Any:
    """Return a copy of ``result`` with the cluster names in ``path``, at every K that matches."""
    try:
        entries = json.loads(path.read_bytes())
        names = {(entry["k"], entry["clusters"]): list(entry["names"]) for entry in entries}
    except OSError, ValueError, KeyError, TypeError:
        raise InvalidDataError(
            f"{path} cannot be read as a file of names. Use the one that the report's "
            '"Export the names" button saves.'
        ) from None
    ks = result.fits if isinstance(result, Sweep) else [None]
    clusterings = [as_cluster_result(result, k) for k in ks]
    keys = [(len(clustering.names), hash_labels(clustering)) for clustering in clusterings]
    matching_keys = [key for key in keys if key in names]
    if not matching_keys:
        raise InvalidDataError(
            f"The names in {path} are for other clusters. Pass the result from which that report "
            "was written."
        )
    for k, digest in matching_keys:
        result = name_clusters(result, names[k, digest], k)
    return result
