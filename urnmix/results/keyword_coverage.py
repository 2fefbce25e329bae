"""Detection of keyword-seeded clusters whose rows mostly lack their keywords."""

import numpy as np

from urnmix.results.cluster_result import ClusterResult
from urnmix.specifications.semi_supervised import match_keywords

_MIN_COVERAGE = 0.25


def report_rare_keywords(clustering: ClusterResult) -> list[str]:
    """Return a note for each seeded cluster in which few rows have all tokens of any keyword."""
    model_frame = clustering.model_frame
    keywords = getattr(model_frame.model, "keywords", None) or {}
    lines = []
    for name, words in keywords.items():
        if name not in clustering.names or np.isnan(clustering.memberships).any():
            continue
        rows = np.flatnonzero(
            (clustering.labels == clustering.names.index(name)) & (model_frame.data.frequency > 0)
        )
        has_keyword = np.zeros(len(rows), bool)
        for columns in filter(None, match_keywords(words, model_frame.encoder).values()):
            has_keyword |= (clustering.occurrences[rows][:, columns] > 0).sum(1) == len(columns)
        if not len(rows):
            lines.append(f"No row belongs to {name!r}, so its keywords found no cluster.")
            continue
        coverage = np.average(has_keyword, weights=model_frame.data.frequency[rows])
        if coverage < _MIN_COVERAGE:
            lines.append(
                f"Only {coverage:.0%} of the rows of {name!r} have one of its keywords. Read them "
                "before trusting the name; more keywords or a larger K may help."
            )
    return lines
