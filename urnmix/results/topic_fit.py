"""The point estimate of LDA."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from urnmix.results.fit import LocalFit
from urnmix.utils.formatting import Block, Heading


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class TopicFit(LocalFit):
    """A `Fit` whose ``responsibilities`` are each document's topic proportions.

    ``weights`` are the topics' proportions of all tokens. ``trace`` is CVB0's leave-one-token-out
    score, which is not a likelihood and need not increase at every step. ``log_likelihood`` and
    ``score_samples`` are Monte Carlo estimates.
    """

    @property
    def concentration(self) -> float:
        """The concentration of the prior on words, specified or learned."""
        return self.model.concentration

    @cached_property
    def log_likelihood(self) -> float:
        """A Monte Carlo estimate of the log probability of the documents."""
        return float(self.model_frame.data.frequency @ self.score_encoded_rows(self.model_frame))

    def compute_comparison_metrics(self) -> dict[str, Any]:
        """Return the LDA-specific columns of this fit in `compare_k`."""
        return {"weight_concentration": self.model.weight_concentration}

    def build_summary(self) -> list[Block]:
        """Return the heading and the summary statistics of the printed output."""
        return [
            Heading(f"LDA, K={self.k}, fitted by CVB0"),
            f"{len(self.ids):,} documents, {len(self.features):,} words; concentration "
            f"{self.concentration:.3g} on words and {self.model.weight_concentration:.3g} "
            "on topics.",
        ]
