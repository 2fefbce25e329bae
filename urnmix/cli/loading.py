"""Loading of the saved result that is passed to a command, and of its training data."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from click import argument

import urnmix as um
from urnmix.cli import options as shared
from urnmix.errors import InvalidArgumentError, UnsupportedCombinationError

if TYPE_CHECKING:
    from urnmix.cli.session import Session

saved_argument = argument("saved", type=shared.PATH)
optional_source_argument = argument("source", type=shared.PATH, required=False)


def load_result(path: Path, k: int | None = None, result_type: str = "any") -> Any:
    """Load a result from a file or from an --out directory.

    ``result_type`` is "any", "fit" or "posterior". If a sweep has no posterior at ``k`` and one is
    requested, it is sampled now.
    """
    from urnmix.cli.output_directory import find_result
    from urnmix.fitting.sample import sample_model_frame, validate_sampler_options
    from urnmix.results.naming import as_cluster_result
    from urnmix.results.stability import Stability
    from urnmix.results.sweep import Sweep

    if path.is_dir():
        result, k = find_result(path, result_type, k)
    else:
        result = um.load(path)
    if k is not None and not isinstance(result, Sweep):
        saved_k = len(as_cluster_result(result).names)
        if saved_k != k:
            raise InvalidArgumentError(f"{path} holds K={saved_k} only. Leave -k out.")
    if result_type == "any":
        return result
    if isinstance(result, Stability):
        result = result.result
    if isinstance(result, Sweep):
        fit = result.fits[len(result.as_cluster_result(k).names)]
        if result_type == "posterior" and fit.k not in result.posteriors:
            model_frame = fit.model_frame.with_hyperpriors()
            return sample_model_frame(model_frame, validate_sampler_options(), fit.seed, fit)
        result = fit if result_type == "fit" else result.posteriors[fit.k]
    if isinstance(result, um.Fit) != (result_type == "fit"):
        command = "fit" if result_type == "fit" else "sample"
        raise UnsupportedCombinationError(
            f"This needs a {result_type}, from urnmix {command} or choose-k; {path} holds none."
        )
    return result


def read_training_data(session: Session, result: Any, source: Path | None) -> Any:
    """Read ``source`` with the encoder of ``result``. Return None if ``source`` is None."""
    from urnmix.results.naming import as_cluster_result

    if source is None:
        file_options = shared.list_option_names(shared.file_format_options)
        session.reject_options(file_options, "it describes a data file, and none was given.")
    first_k = next(iter(getattr(result, "fits", [None])))  # None unless result is a Sweep
    encoder = as_cluster_result(result, first_k).model_frame.encoder
    if source is None:
        return None
    return session.read_data(source, like=encoder)
