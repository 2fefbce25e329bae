"""The one table of combinations that urnmix does not support, with the reason for each.

Every combination that the table does not list works. The table raises the errors, generates the
matrix in docs/capabilities.md, and is tested against every model, side information and function.
"""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from urnmix.data.schema import Schema
from urnmix.errors import UnsupportedCombinationError


class Trait(StrEnum):
    """A property of a model, of its data or of a result. The value names it in messages."""

    KMEANS = "KMeans"
    LDA = "LDA"
    HMM = "HMM"
    FEW_SEQUENCES = "fewer than five sequences"
    OPEN_VOCABULARY = "counts or text"
    ITEMS = "a mixture of items"
    MULTILEVEL_ITEMS = "categorical or mixed items"
    PRODUCT_FAMILY = "dependent or mixed items"
    NONCONJUGATE = "a family that is not conjugate"
    POOLED_PRIOR = 'pooling= or concentration="auto"'
    COVARIATES = "covariates"
    GROUPS = "groups"
    KNOWN_LABELS = "known labels"
    SURVEY_DESIGN = "survey weights, strata or sampling units"
    KEYWORDS = "keywords"
    CLUSTER_PRIORS = "priors by cluster"
    WEIGHT_PRIORS = "a weight_concentration by cluster"
    MERGED = "merged clusters"
    PYMC_MODEL = "a pymc_model"
    PYMC_LIKELIHOOD = "a pymc_model's likelihood"
    FIXED_PYMC_MODEL = "a pymc_model that cannot be rebuilt"
    FIXED_PYMC_LIKELIHOOD = "the likelihood of a pymc_model that cannot be rebuilt"


class Restriction(NamedTuple):
    """Each of ``subjects`` excludes each of ``conflicts``.

    Attributes
    ----------
    subjects : tuple of str
        Operations, as users write them, or traits.
    is_inherent : bool
        Whether the statistics rule the combination out. Otherwise it is not implemented.
    """

    subjects: tuple[str, ...]
    conflicts: tuple[Trait, ...]
    is_inherent: bool
    reason: str
    hint: str


_SIDE_INFORMATION = Trait.COVARIATES, Trait.GROUPS, Trait.KNOWN_LABELS, Trait.SURVEY_DESIGN
_PINNING_TRAITS = Trait.KNOWN_LABELS, Trait.KEYWORDS, Trait.CLUSTER_PRIORS
_REBUILD_HINT = (
    "Fit it with pymc_model= as a function of (k, data). A saved result does not keep the function."
)

RESTRICTIONS = (
    Restriction(
        (Trait.KMEANS,),
        _SIDE_INFORMATION,
        True,
        "it has no mixing distribution and no likelihood for them to enter",
        "Use a mixture, or drop them.",
    ),
    Restriction(
        (Trait.LDA, Trait.HMM),
        _SIDE_INFORMATION,
        False,
        "they are implemented only for models with one label for each row",
        "Use a mixture, or drop them.",
    ),
    Restriction(
        (Trait.KEYWORDS,),
        (Trait.MULTILEVEL_ITEMS,),
        True,
        "a keyword does not say which level of an item it favors",
        "State a prior with prior=.",
    ),
    Restriction(
        (Trait.POOLED_PRIOR,),
        (Trait.PRODUCT_FAMILY,),
        False,
        "the concentration is learned from a conjugate marginal likelihood",
        "Give concentration= a number, and state other priors with prior=.",
    ),
    Restriction(
        (Trait.WEIGHT_PRIORS,),
        (Trait.COVARIATES,),
        True,
        "a multinomial logit replaces the Dirichlet weights",
        "Leave out their prior.",
    ),
    Restriction(
        ("sample", "compare_k", "posterior_k", "check", "check_prior", "compare_completion"),
        (Trait.KMEANS,),
        True,
        "it has no likelihood and no prior, so it has no posterior to sample or score",
        "Use fit_em, or a mixture such as MultinomialMixture.",
    ),
    Restriction(
        ("estimate=", "start="),
        (Trait.KMEANS, Trait.LDA),
        True,
        "it is not fitted by EM, and has one point estimate",
        "Leave the argument out.",
    ),
    Restriction(
        ("loo", "sampler= in compare_k", "lrt=", "posterior_k"),
        (Trait.SURVEY_DESIGN,),
        True,
        "it assumes independent rows of equal weight",
        "Use compare_k with its defaults, which cross-validates with the design.",
    ),
    Restriction(
        ("check", "complete=True", "marginalize=False"),
        (Trait.SURVEY_DESIGN,),
        True,
        "a weighted pseudo-likelihood is not a generative model of the sample",
        "Use goodness_of_fit, which allows for the design.",
    ),
    Restriction(
        ("pymc_model=",),
        (Trait.SURVEY_DESIGN, Trait.LDA, Trait.KMEANS),
        False,
        "a PyMC model is matched only to unweighted mixtures and HMMs",
        "Use a built-in model, with prior= if need be, or sample it with pymc.sample.",
    ),
    Restriction(
        ("pymc_model= in fit_em",),
        (Trait.HMM,),
        False,
        "its optimizer is implemented for mixtures only",
        "Use sample for an HMM.",
    ),
    Restriction(
        ("components= in to_pymc",),
        (Trait.PRODUCT_FAMILY,),
        False,
        "each kind of item has a variable of its own",
        "Extend the model from to_pymc(data, marginalize=False).",
    ),
    Restriction(
        ("posterior_k",),
        (Trait.LDA, Trait.HMM, Trait.PYMC_MODEL),
        False,
        "the evidence is estimated only for a built-in mixture of independent rows",
        "Use compare_k for this model.",
    ),
    Restriction(
        ("dirichlet_process=",),
        (Trait.NONCONJUGATE, Trait.COVARIATES, Trait.GROUPS, *_PINNING_TRAITS),
        False,
        "its sampler needs a conjugate mixture with exchangeable clusters and Dirichlet weights",
        "Use prior= for a prior on K.",
    ),
    Restriction(
        ("lrt=",),
        (Trait.LDA, Trait.HMM, *_PINNING_TRAITS),
        False,
        "the parametric bootstrap is implemented for a mixture with exchangeable clusters",
        "Leave lrt= out.",
    ),
    Restriction(
        ("goodness_of_fit",),
        (Trait.KMEANS, Trait.LDA, Trait.HMM, Trait.OPEN_VOCABULARY, Trait.MERGED),
        True,
        "it tests the contingency table of an unmerged mixture of items",
        "For other models, use check.",
    ),
    Restriction(
        ("goodness_of_fit",),
        (Trait.KNOWN_LABELS,),
        False,
        "its contingency table has no dimension for the labels",
        "Use check, or fit without known=.",
    ),
    Restriction(
        ("goodness_of_fit", "lrt=", "information criteria", "intervals of a fit's coefficients"),
        (Trait.PYMC_MODEL,),
        True,
        "it needs the likelihood apart from the prior, which a PyMC model does not identify",
        "Sample the posterior, and use loo, check and covariate_effects on that.",
    ),
    Restriction(
        ("check_prior",),
        (Trait.PYMC_MODEL,),
        True,
        "it rescales the built-in concentrations, and the PyMC model has its own priors",
        "Use arviz.psense on a posterior from sample(..., complete=True).",
    ),
    Restriction(
        ("stability", "folds=", "bootstrap=", 'sampler="none"'),
        (Trait.FIXED_PYMC_MODEL,),
        True,
        "the model holds its rows, so it cannot be fitted to a part of them",
        _REBUILD_HINT,
    ),
    Restriction(
        ("prediction of new rows",),
        (Trait.FIXED_PYMC_LIKELIHOOD,),
        True,
        "the model holds its rows, so it cannot score others",
        _REBUILD_HINT,
    ),
    Restriction(
        ("bound", "prevalence by step", "include_data=False"),
        (Trait.PYMC_LIKELIHOOD,),
        False,
        "it evaluates the built-in likelihood",
        "Do this in PyMC, or use a built-in model.",
    ),
    Restriction(
        ("forecasting from few sequences",),
        (Trait.PYMC_MODEL,),
        False,
        "it refits the built-in HMM to the start of each sequence",
        "Do this in PyMC, or use a built-in model.",
    ),
    Restriction(
        ("stability",),
        (Trait.FEW_SEQUENCES,),
        True,
        "each refit drops a fifth of the sequences",
        "Cut long sequences into several.",
    ),
    Restriction(
        ("covariate_effects",),
        (Trait.LDA, Trait.HMM),
        False,
        "it regresses one label for each row on the covariates",
        "Use prevalence for shares by a covariate, or use a mixture.",
    ),
    Restriction(
        ("outcomes",),
        (Trait.LDA, Trait.HMM),
        True,
        "a row belongs to several clusters at once, so a cluster has no mean outcome",
        "Use prevalence for shares by the outcome, or use a mixture.",
    ),
    Restriction(
        ("coefficients of the model",),
        (Trait.MERGED,),
        True,
        "the log-odds of a sum of clusters are not linear in the covariates",
        "Use prevalence, or the fit before merging.",
    ),
    Restriction(
        ("compare_completion",),
        (Trait.ITEMS,),
        True,
        "it scores single words, to which such a model gives no probability",
        "Use LDA or a mixture of counts.",
    ),
    Restriction(
        ("compare_em_mcmc",),
        (Trait.LDA,),
        True,
        "it compares one label for each row under EM and under MCMC",
        "Use a mixture or an HMM, or compare the two with compare_partitions.",
    ),
    Restriction(
        ("compare_completion",),
        (Trait.HMM, *_SIDE_INFORMATION),
        False,
        "it scores the words of documents that have no side information",
        "Use LDA or a mixture of counts without it, or use compare_models.",
    ),
    Restriction(
        ("a fit to shards",),
        (Trait.KMEANS, Trait.LDA, Trait.HMM, Trait.COVARIATES),
        False,
        "workers return only the sufficient statistics of a mixture without covariates",
        "Leave client= out, which gathers the shards.",
    ),
)


def get_schema_traits(schema: Schema) -> set[Trait]:
    """Return the kinds of side information that a dataset with this schema has."""
    has_trait = {
        Trait.COVARIATES: schema.get_columns("covariate"),
        Trait.GROUPS: schema.get_columns("group"),
        Trait.KNOWN_LABELS: schema.get_columns("known"),
        Trait.SURVEY_DESIGN: schema.is_survey,
    }
    return {trait for trait, is_present in has_trait.items() if is_present}


def find_restriction(features: Iterable[str]) -> tuple[Restriction, str, Trait] | None:
    """Return the first restriction among these operations and traits, with its two parties."""
    features = set(features)
    for restriction in RESTRICTIONS:
        for subject in restriction.subjects:
            for conflict in restriction.conflicts:
                if subject in features and conflict in features:
                    return restriction, subject, conflict
    return None


def require_supported(*features: str) -> None:
    """Raise `UnsupportedCombinationError` if these operations and traits do not combine."""
    if match := find_restriction(features):
        restriction, subject, conflict = match
        raise UnsupportedCombinationError(
            f"Cannot combine {subject} with {conflict}: {restriction.reason}. {restriction.hint}"
        )
