"""The scores of human evaluation tasks."""

from dataclasses import dataclass

import pandas as pd

from urnmix.utils.formatting import Block, Heading, Printable


@dataclass(frozen=True, repr=False, eq=False)
class TaskScores(Printable):
    """Scores with 89% intervals, which allow for several raters of one task.

    Attributes
    ----------
    intrusion : DataFrame
        By cluster and overall: the proportion of intruders identified. Guessing gives 1/6.
    pairs : DataFrame
        The mean rating within clusters, between them, and the difference.
    """

    intrusion: pd.DataFrame
    pairs: pd.DataFrame

    def build_blocks(self) -> list[Block]:
        """Return the blocks of the printed summary."""
        tables = {"Intruders found (chance: 0.167)": self.intrusion, "Ratings of pairs": self.pairs}
        blocks: list[Block] = []
        for title, table in tables.items():
            if len(table):
                blocks += [Heading(title), table]
        return blocks
