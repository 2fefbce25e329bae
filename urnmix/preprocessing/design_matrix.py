"""Construction of a design matrix from covariates."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from urnmix.data.cells import format_cell, is_number, normalize_text
from urnmix.data.column import encode_series
from urnmix.data.dataset import Dataset, find_column, read_column
from urnmix.data.formulas import parse_formulas
from urnmix.data.missing_codes import reject_missing_codes
from urnmix.data.schema import CellRules
from urnmix.errors import InvalidDataError, format_names

_MAX_LEVELS = 60
_MAX_TERMS = 200
_KNOT_COUNT = 5  # a spline with 5 knots contributes 4 terms


def infer_design_terms(dataset: Dataset) -> dict[str, Any]:
    """Return the specification of the design matrix, which is empty if there are no covariates.

    A numeric covariate gives a linear term, a categorical one gives an indicator for every level
    except the first, and a date gives a spline basis. The key "scaling" holds the matrix that
    standardizes the terms.
    """
    if not dataset.covariates:
        return {}
    formulas = dataset.schema.formulas or dataset.covariates
    rules = dataset.schema.cells.non_feature_rules
    kinds, products = parse_formulas(formulas, list(dataset.other.columns))
    terms: dict[str, Any] = {"levels": {}, "knots": {}, "logs": [], "products": products}
    for name, kind in kinds.items():
        column = dataset.other[name]
        is_date = kind != "levels" and column.dtype != "category" and _is_date_column(column, rules)
        terms["levels"][name] = None if is_date else _find_levels(column, kind, rules)
        if not is_date and terms["levels"][name] is None:
            reject_missing_codes(dataset.column(name), dataset)
        if kind == "log" and is_date:
            raise InvalidDataError(
                f"Covariate {name!r} holds dates, which have no logarithm. Remove log()."
            )
        if kind == "log":
            terms["logs"].append(name)
        if is_date or kind == "smooth":
            values = _read_numeric_column(dataset.other, name, rules, dataset)
            knots = np.quantile(
                np.unique(values), np.linspace(0, 1, min(_KNOT_COUNT, len(set(values))))
            )
            terms["knots"][name] = knots.tolist()
    names = [name for name, _ in _build_columns(dataset.other, terms, dataset)]
    values = build_design_matrix(dataset.other, terms, dataset)
    means = np.average(values, 0, dataset.weights)
    standard_deviations = np.sqrt(np.average((values - means) ** 2, 0, dataset.weights))
    means[0], standard_deviations[0] = 0, 1  # the intercept is not standardized
    is_constant = standard_deviations <= 1e-12 * np.abs(means)
    standardized = (values - means) / np.where(is_constant, np.inf, standard_deviations)
    residual_norms = np.zeros(len(names))
    residual_norms[: len(values)] = np.abs(np.diag(np.linalg.qr(standardized, "r")))
    collinear_terms = np.flatnonzero(residual_norms < 1e-7 * np.sqrt(len(values)))
    if collinear_terms.size:
        raise InvalidDataError(
            f"Covariate {names[collinear_terms[0]]!r} is constant, or follows linearly from the "
            "covariates before it. Remove it."
        )
    scaling = np.diag(1 / standard_deviations)
    scaling[0, 1:] = -means[1:] / standard_deviations[1:]
    return {key: value for key, value in terms.items() if value} | {
        "terms": names,
        "scaling": scaling.tolist(),
    }


def build_design_matrix(
    table: pd.DataFrame, terms: dict[str, Any], dataset: Dataset | None = None
) -> Any:
    """Return the design matrix (rows, terms), intercept first, or None if ``terms`` is empty."""
    if not terms:
        return None
    return np.column_stack([values for _, values in _build_columns(table, terms, dataset)]).astype(
        float
    )


def _is_date_column(column: pd.Series, rules: CellRules) -> bool:
    return read_column(column.to_frame(), str(column.name), rules).dtype.kind == "M"


def _find_levels(column: pd.Series, kind: str, rules: CellRules) -> list[str] | None:
    """Return the levels of a categorical covariate, or None for a numeric one."""
    values, levels = encode_series(column, rules)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return list(
            map(
                format_cell, column[~np.isnan(values)].cat.remove_unused_categories().cat.categories
            )
        )
    if kind == "levels" and not levels:
        levels = [f"{value:.15g}" for value in np.unique(values[np.isfinite(values)])]
    is_mostly_numeric = levels and kind != "levels" and np.mean(list(map(is_number, levels))) > 0.5
    if levels and (len(levels) > _MAX_LEVELS or is_mostly_numeric):
        examples = [level for level in levels if not is_number(level)] or levels
        raise InvalidDataError(
            f"Covariate {column.name!r} has {len(levels):,} values, among them "
            f"{format_names(examples, 3)}. Make them all numbers, or group them into at most "
            f"{_MAX_LEVELS} named levels. For authors, sites or batches, use read(..., groups=) "
            "(--groups), which has no limit."
        )
    return levels


def _build_columns(
    table: pd.DataFrame, terms: dict[str, Any], dataset: Dataset | None
) -> list[Any]:
    """Return a (name, values) pair for each column of the design matrix."""
    rules = dataset.schema.cells.non_feature_rules if dataset else CellRules()
    main_effects = {}
    for name, levels in terms["levels"].items():
        if normalize_text(name) not in map(normalize_text, table.columns):
            raise InvalidDataError(
                f"The model needs the covariate {name!r}. Add it, or pass covariates=."
            )
        if levels is not None:
            codes = _encode_levels(table, name, levels, rules, dataset)
            main_effects[name] = [
                (f"{name}={level}", codes == code) for code, level in enumerate(levels) if code
            ]
            continue
        values = _read_numeric_column(table, name, rules, dataset)
        is_log = name in terms.get("logs", ())
        if is_log and not (values > 0).all():
            raise InvalidDataError(
                f"log({name}) needs values above 0, but the minimum is {values.min():g}."
            )
        if knots := terms.get("knots", {}).get(name):
            basis = _compute_spline_basis(values, knots)
            main_effects[name] = [
                (f"{name} (curve {number})", column) for number, column in enumerate(basis.T, 1)
            ]
        elif is_log:
            main_effects[name] = [(f"log({name})", np.log(values))]
        else:
            main_effects[name] = [(name, values)]
    columns = [("intercept", np.ones(len(table))), *itertools.chain(*main_effects.values())]
    for names in terms.get("products", ()):
        for factors in itertools.product(*(main_effects[name] for name in names)):
            labels, values = zip(*factors)
            columns.append((":".join(labels), np.prod(values, 0)))
            if len(columns) > _MAX_TERMS:
                raise InvalidDataError(
                    f"The covariates expand to over {_MAX_TERMS} terms, the limit. Remove an "
                    "interaction."
                )
    return columns


def _compute_spline_basis(values: np.ndarray, knots: list[float]) -> np.ndarray:
    """Return a natural cubic spline basis that is constant outside the range of ``knots``.

    Each coefficient is the change in the curve from the first knot to one later knot.
    """
    from scipy.interpolate import CubicSpline

    if len(knots) < 2:
        return np.zeros((len(values), 1))
    basis = CubicSpline(knots, np.eye(len(knots))[:, 1:], bc_type="natural")
    return basis(np.clip(values, knots[0], knots[-1]))


def _require_finite(values: np.ndarray, name: str, dataset: Dataset | None) -> np.ndarray:
    missing_mask = ~np.isfinite(values)
    if missing_mask.any():
        row = int(missing_mask.argmax())
        row_name = dataset.format_row_label(row) if dataset else f"row {row + 1}"
        raise InvalidDataError(
            f"Covariate {name!r} is missing in {missing_mask.sum():,} row(s), first in {row_name}. "
            "Fill them in, or drop those rows with read(..., drop_incomplete=True) "
            "(--drop-incomplete)."
        )
    return values


def _read_numeric_column(
    table: pd.DataFrame, name: str, rules: CellRules, dataset: Dataset | None
) -> Any:
    """Return the column ``name`` as floats, with dates as days since the Unix epoch."""
    column = read_column(table, name, rules)
    if column.dtype.kind == "M":
        column = (column - pd.Timestamp(0)) / pd.Timedelta(days=1)
    if column.dtype.kind not in "biuf":
        examples = format_names(
            [value for value in column.dropna().unique() if not is_number(value)], 3
        )
        raise InvalidDataError(
            f"Covariate {name!r} holds {examples}, but the model needs numbers there."
        )
    return _require_finite(column.to_numpy(float), name, dataset)


def _encode_levels(
    table: pd.DataFrame, name: str, levels: list[str], rules: CellRules, dataset: Dataset | None
) -> np.ndarray:
    """Return each row's index in ``levels``, raising for a value that is not among them."""
    values, column_levels = encode_series(table[find_column(list(table.columns), name)], rules)
    unique_values, inverse = np.unique(_require_finite(values, name, dataset), return_inverse=True)
    labels = [
        column_levels[int(value) - 1] if column_levels else f"{value:.15g}"
        for value in unique_values
    ]
    key = normalize_text if len(set(map(normalize_text, levels))) == len(levels) else str
    codes = pd.Index(map(key, levels)).get_indexer(list(map(key, labels)))[inverse]
    if (codes < 0).any():
        raise InvalidDataError(
            f"Covariate {name!r}, row {codes.argmin() + 1}, holds "
            f"{labels[inverse[codes.argmin()]]!r}, which the model has not seen. Its levels are "
            f"{format_names(levels)}."
        )
    return codes
