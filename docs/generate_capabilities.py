"""Write docs/capabilities.md from the capability table: python docs/generate_capabilities.py."""

from pathlib import Path

from urnmix.specifications.capabilities import RESTRICTIONS, Trait, find_restriction

PAGE = Path(__file__).with_name("capabilities.md")

_PRODUCT = {Trait.PRODUCT_FAMILY, Trait.NONCONJUGATE}
_PYMC = {"pymc_model=", Trait.PYMC_MODEL, Trait.NONCONJUGATE}
MODELS: dict[str, set[str]] = {
    "Multinomial": {Trait.OPEN_VOCABULARY},
    "Dirichlet-multinomial": {Trait.OPEN_VOCABULARY, Trait.NONCONJUGATE},
    "Bernoulli": {Trait.ITEMS},
    "Categorical": {Trait.ITEMS, Trait.MULTILEVEL_ITEMS},
    "Dependent": {Trait.ITEMS, *_PRODUCT},
    "Mixed": {Trait.ITEMS, Trait.MULTILEVEL_ITEMS, *_PRODUCT},
    "HMM": {Trait.HMM},
    "LDA": {Trait.LDA, Trait.OPEN_VOCABULARY},
    "k-means": {Trait.KMEANS, Trait.OPEN_VOCABULARY},
    "PyMC function": _PYMC,
    "PyMC model": {Trait.FIXED_PYMC_MODEL, *_PYMC},
}
SIDE_INFORMATION: dict[str, set[str]] = {
    "Frequency weights": set(),
    "Covariates": {Trait.COVARIATES},
    "Groups": {Trait.GROUPS},
    "Known labels": {Trait.KNOWN_LABELS},
    "Survey design": {Trait.SURVEY_DESIGN},
    "Keywords": {Trait.KEYWORDS},
    "Priors by cluster": {Trait.CLUSTER_PRIORS},
}
# The operations of the table that each function involves.
FUNCTIONS: dict[str, set[str]] = {
    "fit_em": set(),
    "predict": set(),
    "sample": {"sample"},
    "sample(complete=True)": {"sample", "complete=True"},
    "loo": {"sample", "loo"},
    "check": {"sample", "check"},
    "compare_k": {"compare_k"},
    "posterior_k": {"posterior_k"},
    "compare_completion": {"compare_completion"},
    "compare_em_mcmc": {"sample", "compare_em_mcmc"},
    "stability": {"stability"},
    "check_prior": {"check_prior"},
    "goodness_of_fit": {"goodness_of_fit"},
    "describe": set(),
    "name_clusters": set(),
    "merge_clusters": set(),
    "prevalence": set(),
    "outcomes": {"outcomes"},
    "covariate_effects": {"covariate_effects"},
    "report": set(),
    "save": set(),
    "save(include_data=False)": {"include_data=False"},
}

_INTRODUCTION = """\
# What combines with what

Models, side information and functions combine freely, except as listed here. An unsupported
combination raises `UnsupportedCombinationError` with the reason. A number in a cell refers to the
[reasons](#reasons) below. This page is generated from the table that raises those errors.

"Dependent" is a mixture with `dependent=`. "PyMC function" is `pymc_model=` given as a function of
K and the data, and "PyMC model" is a finished `pymc.Model`, or in `compare_k` a function of K
alone. `keywords=` and `prior=` are arguments of mixtures only, and `posterior_k` and
`compare_completion` take no `pymc_model=`.
"""


def is_expressible(features: set[str]) -> bool:
    """Return whether the Python interface has the arguments to ask for this combination."""
    is_mixture = not features & {Trait.HMM, Trait.LDA, Trait.KMEANS}
    if features & {Trait.KEYWORDS, Trait.CLUSTER_PRIORS} and not is_mixture:
        return False
    return not (Trait.PYMC_MODEL in features and features & {"posterior_k", "compare_completion"})


def _format_cell(features: set[str]) -> str:
    if not is_expressible(features):
        return "–"
    match = find_restriction(features)
    return "✓" if match is None else f"no ({RESTRICTIONS.index(match[0]) + 1})"


def _format_matrix(rows: dict[str, set[str]], columns: dict[str, set[str]], style: str) -> str:
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    for name, features in rows.items():
        cells = [_format_cell(features | other) for other in columns.values()]
        lines.append([style.format(name), *cells])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _format_reasons() -> str:
    lines = ["| | This | Does not combine with | Kind | Reason |\n", "| --- " * 5 + "|\n"]
    for number, (subjects, conflicts, is_inherent, reason, hint) in enumerate(RESTRICTIONS, 1):
        kind = "Undefined" if is_inherent else "Not implemented"
        explanation = f"{reason[0].upper()}{reason[1:]}. {hint}"
        cells = [str(number), "; ".join(subjects), "; ".join(conflicts), kind, explanation]
        lines.append(f"| {' | '.join(cells)} |\n")
    return "".join(lines)


def build_page() -> str:
    """Return the Markdown of the page."""
    sections = {
        "Side information by model": _format_matrix(SIDE_INFORMATION, MODELS, "{}"),
        "Functions by model": _format_matrix(FUNCTIONS, MODELS, "`{}`"),
        "Functions by side information": _format_matrix(FUNCTIONS, SIDE_INFORMATION, "`{}`"),
        "Reasons": _format_reasons(),
    }
    return _INTRODUCTION + "".join(f"\n## {title}\n\n{body}" for title, body in sections.items())


if __name__ == "__main__":
    PAGE.write_text(build_page())
