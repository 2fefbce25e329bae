"""Reading a directory with one document per file, and extracting fields from ids."""

from collections import Counter
from dataclasses import replace

import pandas as pd

from urnmix.data.dataset import Dataset
from urnmix.data.index_alignment import as_ids
from urnmix.errors import InvalidArgumentError, InvalidDataError, format_names
from urnmix.io.files import File


def read_directory(directory: File) -> pd.DataFrame:
    """Return the .txt files under ``directory``, recursively, with relative paths as ids."""
    root = directory.path
    paths = [path.relative_to(root) for path in sorted(root.rglob("*")) if path.is_file()]
    paths = [path for path in paths if not any(part.startswith(".") for part in path.parts)]
    files = {path: replace(directory, path=root / path) for path in paths}
    texts = {path: file.read_text() for path, file in files.items() if file.suffix == ".txt"}
    if not texts:
        raise InvalidDataError(
            f"The directory {root} contains no .txt files. Pass the path of a file in it, or use "
            "read_shards."
        )
    skipped_counts = Counter(
        file.suffix or "no ending" for path, file in files.items() if path not in texts
    )
    if skipped_counts:
        summary = ", ".join(
            f"{count:,} {suffix}" for suffix, count in skipped_counts.most_common(6)
        )
        directory.warning_messages.append(
            f"Read {len(texts):,} .txt files, and left out {skipped_counts.total():,} others "
            f"({summary}). Save any that are documents as .txt."
        )
    columns = {"id": as_ids([path.as_posix() for path in texts]), "text": list(texts.values())}
    if any(len(path.parts) > 1 for path in texts):
        columns["folder"] = as_ids([path.parent.as_posix() for path in texts])
    return pd.DataFrame(columns, dtype=object)


def add_pattern_fields(dataset: Dataset, pattern: str) -> Dataset:
    """Return ``dataset`` with a column for each named field that ``pattern`` matches in the ids."""
    import parse

    try:
        matches = list(map(parse.compile(pattern).parse, map(str, dataset.ids)))
    except (ValueError, KeyError, NotImplementedError) as error:
        raise InvalidArgumentError(f"The pattern {pattern!r} cannot be used: {error}.") from None
    unmatched_ids = [row_id for row_id, match in zip(dataset.ids, matches) if match is None]
    if unmatched_ids:
        raise InvalidArgumentError(
            f"The pattern {pattern!r} does not fit {format_names(unmatched_ids, 3)}. It must match "
            "each id in full, as '{author}/{date:%Y-%m-%d}_{}.txt' matches "
            "'Smith/2024-12-31_7.txt'."
        )
    fields = pd.DataFrame([match.named for match in matches])
    other = pd.concat([dataset.other.drop(columns=fields.columns, errors="ignore"), fields], axis=1)
    schema = replace(dataset.schema, roles=dataset.schema.roles | dict.fromkeys(fields, "other"))
    return replace(dataset, other=other, schema=schema)
