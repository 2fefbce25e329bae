"""Column roles and preprocessing rules. `read` determines them once; other code only reads them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Literal, Self

type Role = Literal[
    "id",
    "text",
    "frequency",
    "survey weight",
    "covariate",
    "group",
    "known",
    "sequence",
    "time",
    "other",
]

ALL_COLUMNS = "*"  # the key of the markers that apply to all columns


@dataclass(frozen=True)
class TextRules:
    """The tokenization settings, with the stop words listed explicitly.

    ``version`` 1 is the tokenizer of saved results of format 1, which splits at apostrophes.
    """

    stop_words: list[str]
    stem: str | None
    ngrams: int
    version: int = 1


@dataclass(frozen=True)
class CellRules:
    """The rules for parsing cells. Each dict is keyed by lower-case column name, or by "*" for all.

    Attributes
    ----------
    missing, not_missing : dict of list of str
        Additional missing-value markers, and markers to treat as valid values instead.
    positive : dict of list of str
        The level of a binary item that counts as 1.
    order : dict of list of str
        The levels, if the source declares their order.
    case_sensitive : bool, optional
        Whether levels that differ only in case are distinct; None if unspecified.
    """

    missing: dict[str, list[str]] = field(default_factory=dict)
    not_missing: dict[str, list[str]] = field(default_factory=dict)
    positive: dict[str, list[str]] = field(default_factory=dict)
    order: dict[str, list[str]] = field(default_factory=dict)
    case_sensitive: bool | None = None

    @property
    def non_feature_rules(self) -> Self:
        """The rules for non-feature columns, where only a per-column rule makes blanks valid."""
        nonblank_markers = [marker for marker in self.not_missing.get(ALL_COLUMNS, ()) if marker]
        return replace(self, not_missing=self.not_missing | {ALL_COLUMNS: nonblank_markers})

    def with_markers(self, field_name: str, markers: dict[str, list[str]]) -> Self:
        """Return the rules with ``markers`` added to the dict in the field ``field_name``."""
        existing = getattr(self, field_name)
        merged = {
            name: list(dict.fromkeys([*existing.get(name, ()), *markers[name]])) for name in markers
        }
        return replace(self, **{field_name: existing | merged})


def get_column_markers(markers: dict[str, list[str]], column: object) -> list[str]:
    """Return the entries of ``markers``, a dict field of `CellRules`, that apply to ``column``."""
    return [*markers.get(ALL_COLUMNS, ()), *markers.get(str(column).strip().casefold(), ())]


@dataclass(frozen=True)
class Schema:
    """How the rows were preprocessed, so that new rows can be preprocessed identically.

    Attributes
    ----------
    roles : dict
        The one role of each column that is not a feature.
    layout : str
        A "table" of columns, a "matrix", a "long" table of cells, or rows of "symbols".
    text : TextRules, optional
        Present if the features are the words of documents.
    long : list of str
        A long table's columns for row, feature and count.
    transposed : list of str, optional
        If the file had a row for each feature: its columns that were dropped.
    cells : CellRules
        The rules for parsing cells.
    labels : dict
        Each column's description, from the source's metadata.
    positional : bool
        Whether the rows came without ids, as in an array, so that only their order is known.
    steps : list of str
        The columns of a wide table of sequences, in order.
    formulas : list of str
        The covariates as specified, if they include interactions or transforms.
    design : dict
        The columns given as ``strata`` and ``sampling_units``, by argument. They may have a role
        as well.
    """

    roles: dict[str, Role] = field(default_factory=dict)
    layout: Literal["table", "matrix", "long", "symbols"] = "matrix"
    text: TextRules | None = None
    long: list[str] = field(default_factory=list)
    transposed: list[str] | None = None
    cells: CellRules = field(default_factory=CellRules)
    labels: dict[str, str] = field(default_factory=dict)
    positional: bool = False
    steps: list[str] = field(default_factory=list)
    formulas: list[str] = field(default_factory=list)
    design: dict[str, str] = field(default_factory=dict)

    @property
    def is_survey(self) -> bool:
        """Whether the rows have survey weights, strata or sampling units."""
        return bool(self.design) or self.get_column("survey weight") is not None

    def get_columns(self, role: Role) -> list[str]:
        """Return the names of the columns that have ``role``."""
        return [name for name, column_role in self.roles.items() if column_role == role]

    def get_column(self, role: Role) -> str | None:
        """Return the name of the first column that has ``role``, or None."""
        return next(iter(self.get_columns(role)), None)

    def with_role(self, role: Role, names: Iterable[str | None]) -> Self:
        """Assign ``role`` to ``names``, in order. Columns that had that role become "other"."""
        assigned_roles = {name: role for name in names if name is not None}
        remaining_roles = {
            name: "other" if column_role == role else column_role
            for name, column_role in self.roles.items()
            if name not in assigned_roles
        }
        return replace(self, roles=remaining_roles | assigned_roles)
