"""The result of predictive checks."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import xarray as xr

from urnmix.plots.diagnostics import plot_checks
from urnmix.utils.formatting import Block, Heading, Printable


@dataclass(frozen=True, repr=False, eq=False)
class Checks(Printable):
    """The result of `check`.

    Attributes
    ----------
    table : DataFrame
        By check: the tail probability ``p``, whether it ``passed`` at the 1% level, and ``advice``.
    pairs : DataFrame
        Pairs of features, with the correlation observed and expected: the worst 5,000, in order.
    n_pairs, n_possible_pairs : int
        The numbers of examined and of possible pairs. All are examined, up to 1,000
        items or levels, or 100 words; beyond that, those of the most variable features.
    worst_rows : DataFrame
        All rows by position, worst first: ``id``, the ``z`` score of the leave-one-out log
        probability among simulated rows, and whether it is ``flagged``.
    tree : DataTree
        ``observed_data`` and ``posterior_predictive`` (or ``prior_predictive``) of the statistics,
        for ArviZ's ``plot_ppc_*``.
    """

    table: pd.DataFrame
    pairs: pd.DataFrame
    worst_rows: pd.DataFrame
    tree: xr.DataTree
    n_pairs: int
    n_possible_pairs: int
    skipped: list[str] = field(default_factory=list)  # checks that a pymc_model does not allow

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return bool(self.table["passed"].all())

    @property
    def failed(self) -> list[str]:
        """The names of the checks that failed."""
        return list(self.table.index[~self.table["passed"]])

    def build_blocks(self) -> list[Block]:
        """Return the blocks of the printed summary."""
        kind = "Prior" if "prior_predictive" in self.tree else "Posterior"
        blocks: list[Block] = [Heading(f"{kind} predictive checks"), self.table[["p", "passed"]]]
        if self.n_pairs < self.n_possible_pairs:
            blocks.append(
                f"{self.n_pairs:,} of the {self.n_possible_pairs:,} pairs of features were "
                "examined: those of the most variable features."
            )
        elif self.n_pairs:
            blocks.append(f"All {self.n_pairs:,} pairs of features were examined.")
        if self.skipped:
            blocks.append(
                f"Not checked, since your model cannot score new rows: {', '.join(self.skipped)}."
            )
        for name in self.failed:
            blocks.append(f"{name.capitalize()}: {self.table.loc[name, 'advice']}")
            if name == "pairwise dependence":
                blocks.append(self.pairs.head(5))
            if name == "worst rows":
                blocks.append(self.worst_rows.head(5))
        if self.passed:
            qualifier = " in the checks that could be made" if self.skipped else ""
            blocks.append(f"The simulated data look like the real data{qualifier}.")
        return blocks

    def plot(self) -> Any:
        """Plot each observed statistic against its range in the replicates."""
        return plot_checks(self.table, self.tree, self.worst_rows)
