"""Readers for matrix file formats, and assignment of row and column names to a matrix."""

import io
import json
import os
import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from urnmix.data.cells import is_number, parse_cell
from urnmix.data.dataset import Dataset, from_matrix
from urnmix.data.index_alignment import as_ids
from urnmix.data.schema import ALL_COLUMNS, CellRules, Schema
from urnmix.errors import DataError, InvalidArgumentError, InvalidDataError
from urnmix.io.decompression_limits import check_archive_size
from urnmix.io.files import MAX_CELLS, File, FileLayout
from urnmix.utils.memory import require_memory


def read_matrix_market(file: File) -> sparse.coo_array | np.ndarray:
    """Return the matrix in a Matrix Market file, as int64 if it declares and contains integers."""
    from scipy.io import mminfo, mmread

    content = file.read_bytes()
    try:
        row_count, column_count, entry_count, *_ = mminfo(io.BytesIO(content))
        if max(row_count, column_count) > MAX_CELLS or entry_count > len(content):
            raise ValueError(
                f"its header claims {row_count} × {column_count} with {entry_count} entries"
            )
        require_memory(
            100 * (row_count + column_count),
            f"A matrix of {row_count:,} × {column_count:,}",
            "Check its header",
        )
        # Parse as reals: if the banner declares integers, SciPy reads 2.7 as 2 and 1e3 as 1.
        banner = content[: content.find(b"\n")]
        real_banner = re.sub(rb"(?i)(unsigned-)?integer", b"real", banner)
        matrix = mmread(io.BytesIO(content.replace(banner, real_banner, 1)), spmatrix=False)
        values = matrix.data if sparse.issparse(matrix) else matrix
        is_integer = (
            real_banner != banner and (np.abs(values) < 2**53).all() and not (values % 1).any()
        )
        return matrix.astype(np.int64) if is_integer else matrix
    except DataError:
        raise
    except (ValueError, OverflowError, RuntimeError) as error:
        raise InvalidDataError(
            f"{file.name} is not a readable Matrix Market file: {error}"
        ) from None


def read_npz(file: File) -> sparse.sparray | sparse.spmatrix:
    """Return the sparse matrix in a file written by `scipy.sparse.save_npz`."""
    content = file.read_bytes()
    check_archive_size(content, file.name)
    try:
        matrix = sparse.load_npz(io.BytesIO(content))
        if hasattr(matrix, "check_format"):
            matrix.check_format()
    except (ValueError, OSError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidDataError(
            f"{file.name} is not a sparse matrix that SciPy saved: {error}"
        ) from None
    return matrix


def read_lda_c(file: File) -> sparse.csr_array:
    """Return the counts in an lda-c file, whose lines are ``M word:count word:count …``."""
    pattern = re.compile(r"\d{1,9}(\s+\d{1,9}:\d{1,9})*", re.ASCII)
    lines = [(number, line) for number, line in enumerate(file.read_lines(), 1) if line]
    for number, line in lines:
        if not pattern.fullmatch(line) or int(line.split(None, 1)[0]) != line.count(":"):
            raise InvalidDataError(
                f"Line {number} of {file.name} is not lda-c: the number of distinct words, then "
                "that many word:count pairs. For another format, pass format= (--format)."
            )
    pair_text = " ".join(" ".join(line.split(None, 1)[1:]) for _, line in lines).replace(":", " ")
    pairs = np.array(pair_text.split(), np.int64).reshape(-1, 2)
    indptr = np.cumsum([0, *(line.count(":") for _, line in lines)])
    word_count = int(pairs[:, 0].max(initial=-1)) + 1
    require_memory(
        100 * word_count, f"A vocabulary of {word_count:,} words", "Check the word numbers"
    )
    # The format does not store the column count, and the last vocabulary entries may be unused.
    word_count = max(word_count, len(_load_names(file.layout.vocabulary, file, "vocab.txt") or ()))
    return sparse.csr_array((pairs[:, 1], pairs[:, 0], indptr), shape=(len(lines), word_count))


def read_biom(file: File) -> Dataset:
    """Return a BIOM table, standalone or in a QIIME 2 artifact, with one row per sample."""
    import biom
    import h5py

    content = file.read_bytes()
    try:
        if file.suffix == ".qza":
            check_archive_size(content, file.name)
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                (biom_entry,) = (
                    entry
                    for entry in archive.infolist()
                    if re.fullmatch(r"[^/]+/data/[^/]+\.biom", entry.filename)
                )
                content = archive.read(biom_entry)
        if content.startswith(b"\x89HDF"):
            table = biom.Table.from_hdf5(h5py.File(io.BytesIO(content)))
        else:
            table = biom.Table.from_json(json.loads(content))
    except DataError:
        raise
    except (
        ValueError,
        OSError,
        KeyError,
        TypeError,
        zipfile.BadZipFile,
        biom.exception.BiomException,
    ):
        raise InvalidDataError(
            f"{file.name} contains no readable BIOM feature table. Export it again."
        ) from None
    features = table.ids("observation").tolist()
    lineages = (metadata.get("taxonomy") for metadata in table.metadata(axis="observation") or ())
    labels = {
        name: lineage if isinstance(lineage, str) else "; ".join(lineage)
        for name, lineage in zip(features, lineages)
        if lineage
    }
    dataset = from_matrix(table.matrix_data.T, features, as_ids(table.ids()))
    return replace(dataset, schema=Schema(labels=labels))


def _load_names(source: Any, file: File | None, default_filename: str) -> list[str] | None:
    """Return names from a list or path, or else from ``default_filename`` next to ``file``."""
    if source is None and file is not None and (file.path.parent / default_filename).is_file():
        source = file.path.parent / default_filename
    if isinstance(source, str | os.PathLike):
        return File(Path(source), file.layout if file else FileLayout()).read_lines()
    return None if source is None else [str(name) for name in source]


def build_matrix_dataset(
    values: Any, transpose: bool, file: File | None, vocabulary: Any, ids: Any
) -> Dataset:
    """Return the dataset of a matrix, with features named by ``vocabulary`` and rows by ``ids``."""
    dataset = from_matrix(values.T if transpose else values)
    row_count, column_count = dataset.shape
    features = _load_names(vocabulary, file, "vocab.txt")
    row_ids = _load_names(ids, file, "doc_ids.txt")
    for names, size, axis in [(features, column_count, "columns"), (row_ids, row_count, "rows")]:
        if names is not None and len(names) != size:
            raise InvalidDataError(
                f"There are {len(names):,} names, but the matrix has {size:,} {axis}. They come "
                "from vocabulary= and ids= (--vocabulary, --ids), or from vocab.txt and "
                "doc_ids.txt. Pass names that match the shape, or transpose=True (--transpose) if "
                "the rows of the file are features."
            )
    return replace(
        dataset,
        features=features or dataset.features,
        named=features is not None,
        ids=dataset.ids if row_ids is None else as_ids(np.array(row_ids, object)),
        schema=Schema(positional=row_ids is None, transposed=[] if transpose and file else None),
    )


def apply_missing_codes(dataset: Dataset, rules: CellRules) -> Dataset:
    """Return ``dataset`` with NaN in each matrix cell that equals a code in ``rules.missing``."""
    matrix = dataset.matrix.astype(float) if rules.missing else dataset.matrix
    for name, markers in rules.missing.items():
        codes = [parse_cell(marker) for marker in markers if is_number(marker)]
        if 0 in codes:
            raise InvalidArgumentError(
                "In a matrix, 0 cannot be a missing-value code. Pass a DataFrame, or use NaN."
            )
        column_indices = [
            index
            for index, feature in enumerate(dataset.features)
            if name in (ALL_COLUMNS, feature.casefold())
        ]
        matrix.data[np.isin(matrix.data, codes) & np.isin(matrix.indices, column_indices)] = np.nan
    return replace(dataset, matrix=matrix, schema=replace(dataset.schema, cells=rules))
