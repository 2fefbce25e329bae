"""An input file: its bytes and text, the user's parsing options, and notes from parsing."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from urnmix.data.schema import CellRules
from urnmix.errors import InvalidDataError, format_names, validate_choice
from urnmix.io.decompression_limits import MEMORY_PER_BYTE, read_gzip
from urnmix.utils.memory import require_memory

FORMATS = {
    **dict.fromkeys([".csv", ".tsv", ".tab", ".txt", ".shared", ""], "csv"),
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], "xlsx"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".dat", ".ldac", ".lda-c"], "lda-c"),
    **{".sav": "sav", ".zsav": "sav", ".dta": "dta", ".biom": "biom", ".qza": "biom"},
    **{".mtx": "mtx", ".npz": "npz", ".text": "lines"},
}
MAX_CELLS = 2**31 - 1  # non-zero cells; also the maximum row count and column count
_DETECTED_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
_ENCODING_HINT = "Save it as UTF-8, or specify its encoding with encoding= (--encoding)."


class FileLayout(NamedTuple):
    """The user's options for parsing a file; see `read`.

    ``names`` are the columns that the file must have, which identify its header row.
    """

    format: str | None = None
    sheet: str | None = None
    header: int | bool | None = None
    separator: str | None = None
    encoding: str | None = None
    vocabulary: Any = None
    skip_rows: Sequence[int] = ()
    names: Sequence[str] = ()
    rules: CellRules = CellRules()


@dataclass
class File:
    """A file or directory that is being read.

    Its reader fills in ``encodings`` (the number of files decoded with each), ``labels`` (the
    description of each column), ``notes`` and ``warning_messages``.
    """

    path: Path
    layout: FileLayout = field(default_factory=FileLayout)
    encodings: Counter[str] = field(default_factory=Counter)
    labels: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    warning_messages: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The file name, without the directory."""
        return self.path.name

    @property
    def suffix(self) -> str:
        """The lower-case file extension, ignoring a final .gz."""
        return Path(self.name.lower().removesuffix(".gz")).suffix

    @property
    def format(self) -> str:
        """The format that the user specified, or else the format of the file extension."""
        formats = dict.fromkeys(FORMATS.values())
        if self.layout.format is None and self.suffix not in FORMATS:
            raise InvalidDataError(
                f"The file ending {self.suffix!r} is not a format that urnmix reads. Specify one "
                f"with format= (--format): {format_names(formats, 12)}."
            )
        return validate_choice("format", self.layout.format or FORMATS[self.suffix], formats)

    def read_bytes(self) -> bytes:
        """Return the content, decompressed if the file name ends in .gz."""
        try:
            require_memory(
                MEMORY_PER_BYTE * self.path.stat().st_size, f"Reading {self.name}", "Split it"
            )
            is_gzip = self.path.suffix.lower() == ".gz"
            return read_gzip(self.path) if is_gzip else self.path.read_bytes()
        except (OSError, EOFError, zlib.error) as error:
            reason = getattr(error, "strerror", None) or error
            raise InvalidDataError(f"Cannot read {str(self.path)[:200]}: {reason}.") from None

    def read_text(self) -> str:
        """Return the decoded content without a byte order mark, and record the encoding."""
        content = self.read_bytes()
        encoding = self.layout.encoding
        try:
            if encoding:
                text = content.decode(encoding)
            else:
                matches = charset_normalizer.from_bytes(content, cp_isolation=_DETECTED_ENCODINGS)
                best_match = matches.best()
                if best_match is None:
                    raise InvalidDataError(
                        f"{self.name} is not UTF-8, UTF-16 or cp1252 text. {_ENCODING_HINT}"
                    )
                text = str(best_match)
                encoding = best_match.encoding
        except (UnicodeError, LookupError) as error:
            raise InvalidDataError(
                f"{self.name} is not {encoding} text ({error}). {_ENCODING_HINT}"
            ) from None
        self.encodings[encoding.replace("_", "-")] += 1
        return text.removeprefix("\ufeff")

    def read_lines(self) -> list[str]:
        """Return the lines, stripped of white space, without trailing empty lines."""
        return [line.strip() for line in re.split(r"\r\n|\r|\n", self.read_text().rstrip("\r\n"))]

    def format_notes(self) -> list[str]:
        """Return the notes from parsing, after a line that lists the encodings."""
        if not self.encodings:
            return list(self.notes)
        if len(self.encodings) > 1:
            entries = [f"{name} ({count:,} files)" for name, count in self.encodings.most_common()]
        else:
            entries = list(self.encodings)
        return [f"Encoding: {', '.join(entries)}.", *self.notes]
