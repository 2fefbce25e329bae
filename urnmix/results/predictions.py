"""The predicted clusters of new rows."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from urnmix.utils.formatting import Block, Printable

_MAX_DISPLAYED_ROWS = 20


class _PrintableTable(Printable):
    """An adapter that formats `Predictions.table` for printing."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table = table

    def build_blocks(self) -> list[Block]:
        """Return the printed output of the table."""
        return build_prediction_blocks(self.table)


class Predictions(np.ndarray):
    """An array of the index of each row's most probable cluster, which prints as `table`.

    Attributes
    ----------
    table : DataFrame
        Each row's ``id``, its ``cluster`` by name, and its probability of each cluster. For a
        mixture, ``fits`` is false if the row is unlike every cluster, regardless of those
        probabilities.
    """

    _get_table: Callable[[], pd.DataFrame] | None = None

    def __new__(cls, labels: np.ndarray, table: Callable[[], pd.DataFrame]) -> Predictions:
        """Wrap ``labels``. The callable ``table`` is evaluated once, on first access."""
        predictions = labels.view(cls)
        predictions._get_table = cache(table)
        return predictions

    @property
    def table(self) -> pd.DataFrame:
        """The id, cluster name and probabilities of each row, built on first access."""
        if self._get_table is None:
            raise AttributeError(
                "Only the array that predict returns has a table. A copy of it has none."
            )
        return self._get_table()

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __getitem__(self, key: Any) -> Any:
        return np.asarray(self)[key]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self) if self._get_table is None else _PrintableTable(self.table))

    def __str__(self) -> str:
        return str(np.asarray(self) if self._get_table is None else _PrintableTable(self.table))


def build_prediction_blocks(table: pd.DataFrame) -> list[Block]:
    """Return the printed output: the first rows of ``table``, and how many fit no cluster."""
    displayed_rows = table.filter(["id", "cluster", "fits"]).head(_MAX_DISPLAYED_ROWS)
    displayed_rows.insert(2, "probability", table.filter(regex=r"^p\(").max(axis=1))
    blocks: list[Block] = [displayed_rows.set_index("id")]
    if len(table) > _MAX_DISPLAYED_ROWS:
        blocks.append(f"These are the first {_MAX_DISPLAYED_ROWS} of {len(table):,} rows.")
    if "fits" in table and not table["fits"].all():
        blocks.append(
            f"{(~table['fits']).sum():,} of the {len(table):,} rows fit no cluster, so their "
            "probabilities mean little. Chance marks at most a few in 100 ordinary rows."
        )
    return blocks
