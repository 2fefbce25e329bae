"""Formulas for covariates, such as "party * date". They are parsed, and never run as code."""

import re
from collections.abc import Sequence

from urnmix.data.dataset import find_column
from urnmix.errors import InvalidArgumentError

_CALL_PATTERN = re.compile(r"(C|log|s|bs|cr)\(\s*`?([^`,()]+?)`?\s*\)")
_TRANSFORMS = {"C": "levels", "log": "log", "s": "smooth", "bs": "smooth", "cr": "smooth"}


def parse_formulas(
    entries: Sequence[str], columns: list[str]
) -> tuple[dict[str, str], list[list[str]]]:
    """Return the transform (or "") of each column that ``entries`` use, and the interactions.

    Each entry is a formula or the name of one of ``columns``.
    """
    transforms: dict[str, str] = {}
    interactions: list[list[str]] = []
    normalized_columns = {name.strip().casefold() for name in columns}
    for entry in entries:
        is_name = entry.strip().casefold() in normalized_columns or not re.search(r"[~+*:(]", entry)
        terms = [[(entry, "")]] if is_name else _parse_terms(entry)
        for term in terms:
            names = [find_column(columns, name) for name, _ in term]
            for name, (_, transform) in zip(names, term):
                if transforms.setdefault(name, transform) != transform:
                    raise InvalidArgumentError(
                        f"Covariate {name!r} appears in two forms. Keep one of them."
                    )
            if len(names) > 1 and names not in interactions:
                interactions.append(names)
    return transforms, interactions


def _parse_terms(formula: str) -> list[list[tuple[str, str]]]:
    """Return the (column, transform) factors of each term, without constants."""
    from formulaic import Formula
    from formulaic.errors import FormulaicError

    try:
        terms = list(Formula(formula.strip().removeprefix("~")))  # type: ignore[call-overload]
        factors_by_term = [
            [factor for factor in term.factors if factor.eval_method.value != "literal"]
            for term in terms
        ]
    except FormulaicError, SyntaxError, AttributeError:
        raise InvalidArgumentError(
            f"The covariate {formula!r} is neither a column nor a formula such as 'party * date'. "
            "Put a name that has spaces or punctuation between backticks."
        ) from None
    return [
        [_parse_factor(factor.expr, factor.eval_method.value) for factor in factors]
        for factors in factors_by_term
        if factors
    ]


def _parse_factor(expression: str, eval_method: str) -> tuple[str, str]:
    if eval_method == "lookup":
        return expression, ""
    if call := _CALL_PATTERN.fullmatch(expression):
        return call[2], _TRANSFORMS[call[1]]
    raise InvalidArgumentError(
        f"A formula cannot hold {expression!r}. It takes columns, C(x) for levels, log(x), and "
        "s(x) for a smooth curve. Compute anything else as a column."
    )
