"""Data too large for one process: a directory of shards, or a Dask array of sparse blocks."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from urnmix.data.dataset import Dataset
from urnmix.errors import (
    DataError,
    InvalidArgumentError,
    InvalidDataError,
    UnsupportedCombinationError,
)
from urnmix.io.files import File, FileLayout
from urnmix.io.sources import read


@dataclass(frozen=True)
class Shards:
    """Row partitions that are read lazily, by the process that uses them. See `read_shards`."""

    parts: list[Any]  # paths, or Dask's delayed blocks
    settings: dict[str, Any]  # keyword arguments for `read`

    def get_part_names(self) -> list[str]:
        """Return the stem of the output file for each partition."""
        return [
            part.stem if isinstance(part, Path) else f"part-{index:05}"
            for index, part in enumerate(self.parts)
        ]

    def load_dataset(self) -> Dataset:
        """Read all partitions into one dataset in this process."""
        parts = [part if isinstance(part, Path) else part.compute() for part in self.parts]
        return concatenate_shards([read_shard(part, self.settings) for part in parts])


def list_shard_files(directory: Path) -> list[Path]:
    """Return the sorted .npz and .parquet paths, except names that start with "." or "_"."""
    paths = sorted(directory.iterdir()) if directory.is_dir() else []
    return [
        path
        for path in paths
        if path.suffix.lower() in (".npz", ".parquet") and path.name[0] not in "._"
    ]


def read_shards(source: Any, **settings: Any) -> Shards:
    """Return a lazy reference to partitioned data, for `fit_em` and `write_memberships`.

    Parameters
    ----------
    source : path or dask.array.Array
        A directory of SciPy .npz or Parquet files with the same numeric columns, which every
        worker can access at this path; or an array that is chunked by rows.
    **settings
        Passed to `read`, such as ``id``, ``exclude``, ``weights``, ``groups`` or ``vocabulary``.

    Returns
    -------
    Shards
        The partitions and ``settings``. No shard has been read yet.

    Examples
    --------
    >>> import numpy as np, pathlib, scipy.sparse
    >>> pathlib.Path("shards").mkdir()
    >>> for part in "ab":
    ...     scipy.sparse.save_npz(f"shards/{part}.npz", scipy.sparse.csr_array(9 * np.eye(2)))
    >>> um.fit_em(um.MultinomialMixture(2), um.read_shards("shards"), seed=1).labels.shape
    (4,)
    """
    # Read these files here: a worker may have another working directory, or lack the file.
    for name in ("vocabulary", "ids"):
        if isinstance(settings.get(name), str | os.PathLike):
            layout = FileLayout(encoding=settings.get("encoding"))
            settings[name] = File(Path(settings[name]), layout).read_lines()
    if hasattr(source, "to_delayed"):
        if (
            getattr(source, "ndim", 0) != 2
            or not hasattr(source, "numblocks")
            or source.numblocks[1] != 1
        ):
            raise InvalidArgumentError(
                "A Dask array must have two dimensions, and be chunked by rows only."
            )
        return Shards(list(source.to_delayed().ravel()), settings)
    paths = list_shard_files(Path(source).resolve())
    if not paths:
        raise InvalidArgumentError(
            f"{source} is not a directory that contains .npz or .parquet files."
        )
    return Shards(paths, settings)


def as_shards(data: Any) -> Shards | None:
    """Return ``data`` as `Shards` if it is that or a Dask array, and otherwise None."""
    if hasattr(data, "to_delayed"):
        return read_shards(data)
    return data if isinstance(data, Shards) else None


def read_shard(part: Any, settings: dict[str, Any], like: Any = None) -> Dataset:
    """Read one partition. The message of any `DataError` is prefixed with the partition's name."""
    try:
        dataset = read(part, **{"like": like} | settings)
        if (
            dataset.words
            or dataset.documents
            or dataset.covariates
            or dataset.schema.is_survey
            or dataset.schema.get_column("known")
        ):
            raise UnsupportedCombinationError(
                "Shards must contain numbers only: counts or codes, and no covariates, known "
                "labels or survey design."
            )
    except DataError as error:
        shard_name = part if isinstance(part, Path) else "of the array"
        raise type(error)(f"In the shard {shard_name}: {error}") from None
    return dataset


def concatenate_shards(datasets: list[Dataset]) -> Dataset:
    """Concatenate the rows of shards. Of the non-feature columns, only the groups are retained."""
    if any(dataset.features != datasets[0].features for dataset in datasets):
        raise InvalidDataError(
            "The shards differ in their columns. Give them the same columns, or select the "
            "features with columns=."
        )
    weights = [
        np.ones(len(dataset), np.int64) if dataset.weights is None else dataset.weights
        for dataset in datasets
    ]
    matrix = sparse.vstack([dataset.matrix for dataset in datasets], format="csr")
    if datasets[0].schema.get_column("id") is not None:
        ids = np.concatenate([dataset.ids for dataset in datasets])
    else:
        ids = np.arange(matrix.shape[0])
    group_columns = [dataset.other[dataset.schema.get_columns("group")] for dataset in datasets]
    return replace(
        datasets[0],
        matrix=matrix,
        ids=ids,
        weights=np.concatenate(weights),
        other=pd.concat(group_columns, ignore_index=True),
    )
