"""Checkpoints that save each step of `compare_k`, so that an interrupted run can resume."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from urnmix import __version__
from urnmix.errors import InvalidArgumentError, InvalidDataError
from urnmix.fitting.execution_context import resolve_seed
from urnmix.inference.parallel import executor
from urnmix.results.serialization import deserialize_result, serialize_result
from urnmix.results.stored_frame import serialize_encoder
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.atomic_write import write_text
from urnmix.utils.netcdf import decode_labels, write_netcdf

CHECKPOINT_RECORD = "urnmix-checkpoint.json"


class Checkpoint:
    """A directory of saved steps for one data set and one set of settings.

    Attributes
    ----------
    directory : Path or None
        If None, every step is computed and nothing is saved.
    seed : int
        The ``seed`` argument or, if that is None, the seed of the run being resumed.
    """

    def __init__(
        self,
        directory: str | Path | None,
        model_frame: ModelFrame,
        settings: dict[str, Any],
        seed: int | None,
    ):
        self.directory = None if directory is None else Path(directory)
        self.seed = resolve_seed(seed)
        if self.directory is None:
            return
        record = settings | {"data": _hash_data(model_frame), "version": __version__}
        # The JSON round trip makes the record comparable with one that is read from a file.
        record = json.loads(json.dumps(record | {"seed": self.seed}))
        path = self.directory / CHECKPOINT_RECORD
        if not path.exists():
            if self.directory.is_dir() and any(self.directory.glob("step-*.nc")):
                raise InvalidArgumentError(
                    f"{directory} contains checkpoint steps of an unknown run. "
                    "Use another directory."
                )
            write_text(json.dumps(record, indent=1), path, overwrite=False)
            return
        try:
            saved_record = json.loads(path.read_text())
            self.seed = record["seed"] = saved_record["seed"] if seed is None else seed
        except ValueError, KeyError, TypeError:
            saved_record = {}
        changed_keys = [key for key in record if saved_record.get(key) != record[key]]
        if changed_keys:
            raise InvalidArgumentError(
                f"{directory} contains an unfinished run that differs in "
                f"{', '.join(changed_keys[:4])}, so it cannot be resumed. Repeat that run, "
                "delete the directory, or use another directory."
            )

    def run_step(self, name: str, compute: Callable[[], Any]) -> Any:
        """Return the saved result of step ``name``, or call ``compute`` and save its result."""
        return self.run_steps(lambda _: compute(), {name: None})[0]

    def run_steps(
        self,
        compute: Callable[[Any], Any],
        arguments: dict[str, Any],
        use_threads: bool = False,
        remote: bool = False,
    ) -> list[Any]:
        """Return the result of each step, computing and saving those that are not yet saved.

        ``arguments`` maps each step's name to the argument that ``compute`` receives.
        """
        directory = self.directory
        paths = {name: directory / f"step-{name}.nc" for name in arguments} if directory else {}
        results = {name: _load_step(path) for name, path in paths.items() if path.exists()}

        def save_result(name: str, result: Any) -> None:
            results[name] = result
            if paths:
                write_netcdf(serialize_result(result), paths[name], overwrite=False)

        pending_names = [name for name in arguments if name not in results]
        executor.parallel_map(
            lambda name: compute(arguments[name]), pending_names, use_threads, remote, save_result
        )
        return [results[name] for name in arguments]


def _hash_data(model_frame: ModelFrame) -> str:
    """Return a hash of the data that also covers its encoder, row ids and side columns."""
    metadata = json.dumps(
        [serialize_encoder(model_frame.encoder), model_frame.ids.tolist()]
    ).encode()
    for values in model_frame.data.columns.values():
        metadata += np.ascontiguousarray(model_frame.expand_rows(values)).tobytes()
    return model_frame.fingerprint + hashlib.sha256(metadata).hexdigest()


def _load_step(path: Path) -> Any:
    try:
        return deserialize_result(decode_labels(xr.load_datatree(path, engine="h5netcdf")))
    except OSError, ValueError, KeyError:
        raise InvalidDataError(f"{path} is damaged. Delete it to recompute that step.") from None


def remove_checkpoint(directory: Path) -> None:
    """Delete the checkpoint files in ``directory``, and the directory if it is then empty."""
    if (directory / CHECKPOINT_RECORD).exists():
        for path in [
            *directory.glob("step-*.nc"),
            *directory.glob(".*.partial"),
            directory / CHECKPOINT_RECORD,
        ]:
            path.unlink()
        if not any(directory.iterdir()):
            directory.rmdir()
