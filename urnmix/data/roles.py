"""The user's arguments that assign roles to columns and meanings to cells."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from pandas.api.types import is_list_like

from urnmix.data.cells import to_marker
from urnmix.data.dataset import find_column
from urnmix.data.formulas import parse_formulas
from urnmix.data.schema import ALL_COLUMNS, CellRules


@dataclass(frozen=True)
class Roles:
    """The arguments of `read` that name columns. Schema inference fills in some that are unset."""

    id: str | None = None
    text: str | None = None
    weights: str | None = None
    columns: list[str] | None = None
    exclude: list[str] = field(default_factory=list)
    include: list[str] = field(default_factory=list)
    covariates: list[str] = field(default_factory=list)
    sequence: str | None = None
    time: str | None = None
    labels: list[str] = field(default_factory=list)  # group, known-cluster and survey columns

    def resolve_names(self, names: list[str]) -> Roles:
        """Return the roles with each column name replaced by its match in ``names``."""
        known_names = set(names)

        def resolve_name(requested: Any) -> Any:
            if isinstance(requested, list):
                return [resolve_name(name) for name in requested]
            if requested is None or requested in known_names:
                return requested
            return find_column(names, requested)

        roles = vars(self) | {"covariates": list(parse_formulas(self.covariates, names)[0])}
        return Roles(**{role: resolve_name(requested) for role, requested in roles.items()})

    @property
    def non_feature_columns(self) -> set[str | None]:
        """The columns that are known not to be features."""
        single_columns = self.id, self.text, self.weights, self.sequence, self.time
        return {*single_columns, *self.exclude, *self.covariates, *self.labels}


def as_names(names: Any) -> list[str]:
    """Return one name, or an iterable of names, as a list of strings."""
    return [names] if isinstance(names, str) else [str(name) for name in names]


def as_markers(user_value: Any) -> dict[str, list[str]]:
    """Convert a marker, a list of markers, or a dict of either by column, for `CellRules`."""
    if user_value is None:
        return {}
    markers_by_column = user_value if isinstance(user_value, Mapping) else {ALL_COLUMNS: user_value}
    return {
        str(name).strip().casefold(): [
            to_marker(marker) for marker in (markers if is_list_like(markers) else [markers])
        ]
        for name, markers in markers_by_column.items()
    }


def build_cell_rules(
    training_rules: CellRules,
    missing: Any,
    not_missing: Any,
    positive: Any,
    case_sensitive: bool | None,
) -> CellRules:
    """Return ``training_rules`` extended by the user's arguments to `read`."""
    rules = training_rules
    arguments = {"missing": missing, "not_missing": not_missing, "positive": positive}
    for field_name, markers in arguments.items():
        rules = rules.with_markers(field_name, as_markers(markers))
    return rules if case_sensitive is None else replace(rules, case_sensitive=case_sensitive)
