"""The steps that all commands have in common: read data, build a model, print and write."""

import inspect
import json
import math
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from rich.console import Console

import urnmix as um
from urnmix.cli.options import PUBLIC_MODELS, format_model_name, parse_named_lists
from urnmix.cli.output_directory import check_output_files
from urnmix.data.schema import ALL_COLUMNS
from urnmix.data.schema_inference import apply_heuristics
from urnmix.data.stop_words import LANGUAGES
from urnmix.errors import (
    DataWarning,
    InvalidArgumentError,
    InvalidDataError,
    format_names,
    validate_choice,
)
from urnmix.fitting.execution_context import use_execution_context
from urnmix.io.files import File
from urnmix.io.shards import Shards, list_shard_files, read_shard
from urnmix.utils.atomic_write import format_csv, lock_directory, write_atomically, write_text
from urnmix.utils.formatting import Block, build_renderable

_COLUMN_VALUE_OPTIONS = ("missing", "not_missing", "positive")  # these take [COL=]VALUE
# Each flag sets an argument of `read` to False.
_NEGATING_FLAGS = {
    "no_header": "header",
    "no_transpose": "transpose",
    "ignore_case": "case_sensitive",
    "no_sampling_units": "sampling_units",
}
_SEPARATOR_ALIASES = {"\\t": "\t", "tab": "\t", "space": " "}


class Session:
    """One invocation of a command, with the options that the user passed."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = {
            name: value
            for name, value in options.items()
            if not (value is None or value is False or value == ())
        }
        self.overwrite = "overwrite" in self.options
        self.output_directory: Any = self.options.get("out")
        self.as_json = "as_json" in self.options
        self.quiet = "quiet" in self.options
        self.output_files: Sequence[str] = ()
        self._exit_stack = ExitStack()
        self._is_output_locked = False
        self.supports_shards = False  # if true, `read_data` returns shards without loading them
        # Redirected output gets a fixed, large width, so that lines do not wrap for grep and diff.
        self.console = Console(stderr=self.as_json, width=None if sys.stdout.isatty() else 160)

    def get_keyword_arguments(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Return the options that match keyword-only parameters of ``function``.

        --weights and --covariate name columns, so they are passed only to `read`.
        """
        parameters = inspect.signature(function).parameters
        names = {
            name
            for name, parameter in parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY
        }
        if function is not um.read:
            names -= {"weights", "covariates"}
        return {name: value for name, value in self.options.items() if name in names}

    @contextmanager
    def open_context(self, *output_files: str) -> Iterator[None]:
        """Check that ``output_files`` are writable, then apply --jobs, --quiet and --scheduler.

        The first of ``output_files`` is the file that `save_result` writes.
        """
        self.output_files = output_files
        if self.output_directory is not None and output_files:
            check_output_files(self.output_directory, output_files, self.overwrite)
        with (
            self._exit_stack,
            self._open_dask_client() as client,
            use_execution_context(self.options.get("jobs"), False if self.quiet else None),
        ):
            if client:
                self.options["client"] = client
            yield

    def _lock_output_directory(self) -> None:
        """Lock the output directory until the command ends, and check it again."""
        if self._is_output_locked:
            return
        self._exit_stack.enter_context(lock_directory(self.output_directory))
        renames = check_output_files(self.output_directory, self.output_files, self.overwrite)
        for old_path, new_path in renames.items():
            old_path.replace(new_path)
        self._is_output_locked = True
        self.overwrite = True

    def save_result(self, result: Any) -> None:
        """Save ``result`` to the first file that was passed to `open_context`."""
        self._lock_output_directory()
        um.save(result, self.output_directory / self.output_files[0], overwrite=True)

    def _open_dask_client(self) -> Any:
        address = self.options.get("scheduler")
        if address is None:
            return nullcontext()
        from distributed import Client

        try:
            return Client(address, timeout=10)
        except (OSError, ValueError) as error:
            raise InvalidArgumentError(
                f"Cannot reach a Dask scheduler at {address}: {error}"
            ) from None

    def read_data(self, path: Path, like: Any = None) -> Any:
        """Read ``path`` as a `Dataset` or as `Shards`, and print a summary of the input.

        ``like`` is a fit or an encoder whose preprocessing is reused, as in `read`.
        """
        settings = self._build_read_settings(is_new_fit=like is None)
        if like is None and list_shard_files(path):
            shards = um.read_shards(path, **settings)
            self.print_status(f"{len(shards.parts):,} shards. The first:")
            self.print_status(*read_shard(shards.parts[0], shards.settings).build_blocks())
            return shards if self.supports_shards else shards.load_dataset()
        with warnings.catch_warnings():
            if not self.quiet:  # the summary that is printed below repeats these warnings
                warnings.simplefilter("ignore", DataWarning)
            data = um.read(path, like=like, **settings)
        if data.weights is None:
            self.reject_options(["exact_weights"], "there are no frequency weights.")
        self.print_status(*data.build_blocks())
        for name in np.ravel(self.options.get("by", ())).tolist():
            data.column(name)  # raises for an unknown --by column before any fitting starts
        return data

    def _build_read_settings(self, is_new_fit: bool) -> dict[str, Any]:
        """Convert the options to keyword arguments of `read`."""
        settings = self.get_keyword_arguments(um.read)
        settings |= {
            name: _parse_column_values(settings[name])
            for name in _COLUMN_VALUE_OPTIONS
            if name in settings
        }
        for flag, name in _NEGATING_FLAGS.items():
            if flag in self.options and name in settings:
                flags = " and ".join(map(format_flag, (name, flag)))
                raise InvalidArgumentError(f"{flags} contradict each other. Pass only one of them.")
            if flag in self.options:
                settings[name] = False
        if "stop_words" in settings or "stop_word" in self.options:
            settings["stop_words"] = self._resolve_stop_words()
        if "items" in self.options:
            settings["include"] = [
                *settings.get("include", ()),
                *parse_named_lists(self.options["items"]),
            ]
        if is_new_fit and (by_columns := self._find_by_columns(settings)):
            settings["exclude"] = [*settings.get("exclude", ()), *by_columns]
        if "separator" in settings:
            separator = settings["separator"]
            settings["separator"] = _SEPARATOR_ALIASES.get(separator, separator)
        return settings

    def _find_by_columns(self, settings: dict[str, Any]) -> list[str]:
        """Return the --by columns of the file, which must not be used as features."""
        pattern = settings.get("pattern", "")
        return [name for name in self.options.get("by", ()) if f"{{{name}" not in pattern]

    def reject_options(self, names: Iterable[str], reason: str) -> None:
        """Raise if the user passed one of the options ``names``, which would have no effect."""
        if flags := [format_flag(name) for name in names if name in self.options]:
            raise InvalidArgumentError(f"{', '.join(flags)} would have no effect: {reason}")

    def _resolve_stop_words(self) -> list[str]:
        source = self.options.get("stop_words", "auto")
        if source in ("auto", *LANGUAGES):
            words = [source]
        elif source == "none":
            words = [""]
        elif os.path.exists(source):
            words = ["", *" ".join(File(Path(source)).read_lines()).split()]
        else:
            raise InvalidArgumentError(
                f"--stop-words takes none, a file or one of {format_names(LANGUAGES, 40)}."
            )
        return [*words, *self.options.get("stop_word", ())]

    def build_model(self, data: Any, k: int) -> Any:
        """Return the model that --model names, or else the default for ``data``, with K = ``k``."""
        if isinstance(data, Shards):
            data = read_shard(data.parts[0], data.settings)
        requested_name = self.options.get("model", "mixed" if "items" in self.options else "")
        if requested_name:
            name, reason = requested_name, "as asked"
        else:
            name, reason = apply_heuristics(data, "model")
        model_classes = {
            format_model_name(class_name): getattr(um, class_name) for class_name in PUBLIC_MODELS
        }
        name = validate_choice("--model", name.lower(), model_classes)
        model_class = model_classes[name]
        settings = self._build_model_settings(data)
        unsupported_settings = settings.keys() - {field.name for field in fields(model_class)}
        if unsupported_settings:
            flag = next(iter(unsupported_settings)).replace("_", "-")
            raise InvalidArgumentError(f"--{flag} does not apply to --model {name}.")
        self.print_status(f"Model: {name}, {reason}.", "")
        return model_class(k, **settings)

    def _build_model_settings(self, data: um.Dataset) -> dict[str, Any]:
        """Convert the options to keyword arguments of a model's constructor."""
        names = "concentration", "weight_concentration", "tfidf", "emission"
        settings = {name: self.options[name] for name in names if name in self.options}
        if "keywords" in self.options:
            settings["keywords"] = parse_named_lists(self.options["keywords"])
        if "items" in self.options:
            settings["items"] = {
                column: ",".join(kinds)
                for column, kinds in parse_named_lists(self.options["items"]).items()
            }
        if "dependent" in self.options:
            settings["dependent"] = [
                [item.strip() for item in entry.split(",")] for entry in self.options["dependent"]
            ]
        if not data.schema.get_column("group"):
            self.reject_options(["no_wording"], "there are no --groups.")
        if "no_wording" in self.options:
            settings["wording"] = False
        if "priors" in self.options:
            try:
                settings["prior"] = json.loads(File(self.options["priors"]).read_text())
            except json.JSONDecodeError as error:
                raise InvalidDataError(
                    f"{self.options['priors']} is not valid JSON: {error}."
                ) from None
        return settings

    def print_status(self, *blocks: Block) -> None:
        """Print an informational message, unless --quiet was passed."""
        if not self.quiet:
            self.console.print(build_renderable(list(blocks)))

    def write_tables(self, **tables: pd.DataFrame) -> None:
        """Write each table to the output directory, as a CSV file named after its keyword."""
        self._lock_output_directory()
        for name, table in tables.items():
            write_text(format_csv(table), self.output_directory / f"{name}.csv", self.overwrite)

    def write_figure(self, figure: Any, file_name: str) -> None:
        """Write ``figure`` to the output directory as a PNG file."""
        with (
            write_atomically(self.output_directory / file_name, self.overwrite) as temporary_path,
            warnings.catch_warnings(action="ignore"),
        ):
            figure.savefig(temporary_path, format="png", dpi=150)

    def write_report(self, result: Any, data: Any, path: Path) -> None:
        """Write the HTML report of ``result`` to ``path``."""
        settings: dict[str, Any] = self.get_keyword_arguments(um.report) | {
            "overwrite": self.overwrite
        }
        um.report(result, data, path, documents="no_documents" not in self.options, **settings)

    def print_result(self, summary: dict[str, Any], *blocks: Block) -> None:
        """Print ``summary`` as JSON if --json was passed, and otherwise ``blocks`` as text."""
        if self.as_json:
            print(json.dumps(_to_json_value(summary), allow_nan=False))
        else:
            self.console.print(build_renderable(list(blocks)))
        if self.output_directory is not None:
            self.print_status(f"Wrote {self.output_directory}")


def format_flag(name: str) -> str:
    """Return the command-line flag of the running command's parameter ``name``."""
    parameters = click.get_current_context().command.params
    return next(max(parameter.opts, key=len) for parameter in parameters if parameter.name == name)


def _parse_column_values(entries: tuple[str, ...]) -> dict[str, list[str]]:
    """Parse VALUE and COLUMN=VALUE entries, in which commas may separate several values."""
    values_by_column: dict[str, list[str]] = defaultdict(list)
    for entry in entries:
        column, _, values = entry.rpartition("=")
        values_by_column[column or ALL_COLUMNS] += re.split(r",(?! )", values)
    return values_by_column


def _to_json_value(value: Any) -> Any:
    """Convert ``value`` to the types of strict JSON. NaN and infinities become None."""
    if isinstance(value, pd.DataFrame):
        value = value.reset_index(drop=value.index.names == [None]).to_dict("records")
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_json_value(element) for key, element in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(element) for element in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
