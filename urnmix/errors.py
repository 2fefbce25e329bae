"""The exceptions and warnings that urnmix raises deliberately, and validation of arguments."""

import difflib
from collections.abc import Iterable, Sequence
from numbers import Integral, Real
from typing import Any


class DataError(ValueError):
    """The base class of every error that urnmix raises deliberately.

    The message names the cause and the fix. Catch a subclass to distinguish the causes.
    """


class InvalidDataError(DataError):
    """The data, or a file, is malformed or ambiguous, or does not suit the model."""


class InvalidArgumentError(DataError):
    """An argument has an invalid type or value, or contradicts another argument."""


class UnsupportedCombinationError(DataError):
    """The function is not defined for this combination of model, result and side information."""


class InsufficientMemoryError(DataError):
    """The work would need more memory than is available, so it was not started."""


class DataWarning(UserWarning):
    """Part of the input was excluded, or is unknown to the model."""


class ConvergenceWarning(UserWarning):
    """A result has not converged or is not identified, and should not be trusted."""


def format_names(names: Iterable[Any], max_count: int = 6) -> str:
    """Return up to ``max_count`` names, quoted and joined for a message."""
    quoted_names = [repr(str(name)[:40]) for name in names]
    text = ", ".join(quoted_names[:max_count])
    if len(quoted_names) > max_count:
        text += f" and {len(quoted_names) - max_count:,} more"
    return text


def build_not_found_error(kind: str, name: str, known_names: Sequence[str]) -> DataError:
    """Return the error for an unknown ``name``, which suggests the closest of ``known_names``."""
    if not len(known_names):
        hint = "There are none."
    elif close_matches := difflib.get_close_matches(name, known_names[:5000], 1):
        hint = f"Did you mean {close_matches[0]!r}?"
    else:
        hint = f"There are: {format_names(known_names, 12)}."
    return InvalidArgumentError(f"There is no {kind} {name!r}. {hint}")


def validate_integer(name: str, value: Any, minimum: int = 1, maximum: float = float("inf")) -> int:
    """Return the argument ``name`` as an int, if it is an integer within the bounds."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if is_integer and minimum <= int(value) <= maximum:
        return int(value)
    bounds = (
        f"of at least {minimum}" if maximum == float("inf") else f"from {minimum} to {maximum:,}"
    )
    raise InvalidArgumentError(f"{name} must be a whole number {bounds}, not {value!r}.")


def validate_number(name: str, value: Any, minimum: float = 1e-6, maximum: float = 1e6) -> float:
    """Return the argument ``name`` as a float, if it is a real number within the bounds."""
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    if is_real and minimum <= float(value) <= maximum:
        return float(value)
    raise InvalidArgumentError(
        f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r}."
    )


def validate_choice[Choice](name: str, value: Choice, choices: Iterable[Any]) -> Choice:
    """Return the argument ``name``, if it is one of ``choices``."""
    choices = list(choices)
    if value not in choices:
        raise InvalidArgumentError(
            f"{name} must be one of {format_names(choices, 12)}, not {value!r}."
        )
    return value
