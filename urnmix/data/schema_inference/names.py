"""Predicates on column and row names, which the heuristics use in addition to the values."""

import re
from collections.abc import Callable


def _build_name_matcher(pattern: str) -> Callable[[str], bool]:
    compiled = re.compile(pattern, re.IGNORECASE)
    return lambda name: len(name) < 60 and bool(compiled.fullmatch(name.strip()))


is_id_name = _build_name_matcher(
    r"#?((.*[ _.-])?id|id[ _.-].*|.*(?-i:[a-z](ID|Id))|uuid"
    r"|(row|case|resp\w*|subj\w*|doc\w*|sample|user|patient|tweet|record)id)"
)
is_unit_name = _build_name_matcher(
    r"index|subject|patient|participant|respondent|sample|case|record|name|file(_?name)?|site|no\.?"
)
is_unnamed = _build_name_matcher(r"unnamed: \d+|\.\.\.\d+|")
is_label_name = _build_name_matcher(r"labels?|class|cluster|target|group|true_label")
is_text_name = _build_name_matcher(r"text|body|content|tokens")
is_document_name = _build_name_matcher(
    r"(\w+ ){0,2}(text|body|content|doc|document|review|comment|response|answer|tweet|message"
    r"|abstract|title|feedback|description|sentence|headline)s?|\w+_\w+"
)
is_frequency_name = _build_name_matcher(r"n|freq|frequency|count")
is_weight_name = _build_name_matcher(r"freq|frequency|(\w+_)?weights?|wt|wgt")
is_year_name = _build_name_matcher(r".*(year|yr).*")
is_total_name = _build_name_matcher(r"(grand |column |row |sub-?)?(totals?|sum|summe|gesamt):?")
is_taxon_name = _build_name_matcher(
    r"#?(otu|asv|zotu|feature|(ncbi_)?tax(on|onomy)?)[ _.]?id|#?(otu|asv|zotu)|clade_name|taxon"
    r"|taxonomy|representative_sequence"
)
is_remainder_name = _build_name_matcher(
    r"others?|un(assigned|classified|known|identified)([;|_ ].*)?"
)
is_statistic_name = _build_name_matcher(
    r"mean|average|avg|median|sd|s\.d\.|st(an)?d.*|(min|max)(\.|imum)?|count|n"
)
_TAXON_PATTERN = re.compile(r"(z?otu|asv)[_ -]?\d+$|[ACGT]{50,}$|[kd]__\w", re.IGNORECASE)


def is_role_name(name: str) -> bool:
    """Return whether ``name`` suggests an id, label, frequency, weight or total column."""
    predicates = is_id_name, is_label_name, is_frequency_name, is_weight_name, is_total_name
    return any(predicate(name) for predicate in predicates)


def is_taxon(name: str) -> bool:
    """Return whether ``name`` is an OTU or ASV label, a DNA sequence or a taxonomic lineage."""
    return bool(_TAXON_PATTERN.match(name))
