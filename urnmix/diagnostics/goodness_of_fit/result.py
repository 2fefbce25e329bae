"""The result of `goodness_of_fit`, and its printed text."""

import math
from dataclasses import dataclass, field

import pandas as pd

from urnmix.utils.formatting import Block, Heading, Printable, format_to_precision

SIGNIFICANCE_LEVEL = 0.05
_MIN_REPLICATES_MESSAGE = "A test at the 5% level needs at least 19 replicates."


@dataclass(frozen=True, repr=False, eq=False)
class Goodness(Printable):
    """The fit statistics, tests and estimates that `goodness_of_fit` returns.

    Attributes
    ----------
    tests : DataFrame
        For G² and Pearson's χ²: the ``statistic``, ``df``, and ``p``, which is not from the χ²
        distribution where ``sparse``. It is empty if some items are counts or measurements.
    bivariate_residuals : DataFrame
        By pair of items, worst first: the ``residual`` (χ² over its df), its ``p``, and
        ``p_any``, which is corrected for the number of pairs.
    patterns : DataFrame
        Each observed pattern with its ``observed`` and ``expected`` rows, and their ``residual``.
    classification : DataFrame (K, K)
        For each true class, the probability that a row is assigned to each class.
    weights, components : DataFrame
        Each ``estimate`` with its standard error ``se``; a posterior adds ``low`` and ``high``.
    criteria : dict
        The log-likelihood, AIC, BIC, CAIC, sample-adjusted BIC and entropy.
    invariance : DataFrame
        With groups: likelihood-ratio tests of equal mixing weights, and of equal item parameters.
    """

    title: str
    tests: pd.DataFrame
    sparse: bool
    bivariate_residuals: pd.DataFrame
    patterns: pd.DataFrame
    classification: pd.DataFrame
    weights: pd.DataFrame
    components: pd.DataFrame
    criteria: dict[str, float]
    invariance: pd.DataFrame
    notes: list[str]
    numeric: list[str] = field(default_factory=list)  # the items that dependent= cannot take
    replicates: int | None = None  # of the bootstrap; None in results saved before format 4
    is_design_based: bool = False

    def _get_test_value(self, test: str, column: str) -> float:
        return float(self.tests[column].get(test, float("nan")))

    @property
    def g_squared(self) -> float:
        """The likelihood-ratio statistic G², or NaN if there is no table of patterns."""
        return self._get_test_value("G²", "statistic")

    @property
    def chi_squared(self) -> float:
        """Pearson's χ², or NaN if there is no table of patterns."""
        return self._get_test_value("Pearson's χ²", "statistic")

    @property
    def degrees_of_freedom(self) -> int | None:
        """The degrees of freedom of both tests, or None if there is no table of patterns."""
        return int(self._get_test_value("G²", "df")) if len(self.tests) else None

    @property
    def p_value(self) -> float:
        """The p-value of G²."""
        return self._get_test_value("G²", "p")

    def build_blocks(self) -> list[Block]:
        """Return the headings, tables and sentences to print."""
        criteria_text = "; ".join(
            f"{name} {value:,.{3 if abs(value) < 2 else 1}f}"
            for name, value in self.criteria.items()
        )
        blocks: list[Block] = [Heading(self.title), f"{criteria_text}."]
        if len(self.tests):
            blocks.append(self.tests)
        blocks += self._describe_table_test()
        pairs = self.bivariate_residuals
        if len(pairs):
            blocks += [
                Heading("The pairs of items that the classes explain least"),
                pairs.head(5).reset_index(1).dropna(axis=1, how="all"),
                self._describe_pair_test(),
            ]
        blocks += [Heading("Weights"), self.weights, Heading("Items, with standard errors")]
        cells = self.components.apply(
            lambda row: _format_estimate(row["estimate"], row["se"]), axis=1
        )
        blocks += [cells.unstack("cluster", sort=False)]
        blocks += [Heading("Where the rows of each true class are assigned"), self.classification]
        if len(self.invariance):
            blocks += [
                Heading("Are the groups alike?"),
                self.invariance,
                self._describe_invariance_tests(),
            ]
        return blocks + self.notes

    def _is_decisive(self, bootstrap_p: float) -> bool:
        """Return whether the bootstrap had enough replicates for a p-value to reach the level."""
        if self.replicates is None or self.is_design_based:
            return not math.isnan(bootstrap_p)
        return 1 / (self.replicates + 1) <= SIGNIFICANCE_LEVEL

    def _describe_table_test(self) -> list[str]:
        if not len(self.tests):
            return []
        if self.tests["df"].iloc[0] <= 0:
            return ["The table of patterns cannot be tested: it leaves no degrees of freedom."]
        if self.sparse and not self._is_decisive(self.p_value):
            return [f"The table of patterns was not tested. {_MIN_REPLICATES_MESSAGE}"]
        source = "a bootstrap" if self.sparse else "the χ² distribution"
        verdict = "does not fit" if self.p_value <= SIGNIFICANCE_LEVEL else "is consistent with"
        if self.is_design_based:
            return [
                f"The model {verdict} the table of patterns. The p-values are from score tests "
                "that allow for the survey's design."
            ]
        sentence = f"By G², the model {verdict} the table of patterns"
        if (self.tests["p"].iloc[1] <= SIGNIFICANCE_LEVEL) != (self.p_value <= SIGNIFICANCE_LEVEL):
            sentence += ", but Pearson's χ² disagrees"
        return [f"{sentence}. The p-values are from {source}."]

    def _describe_pair_test(self) -> str:
        first_item, second_item = self.bivariate_residuals.index[0]
        p_any = self.bivariate_residuals["p_any"].iloc[0]
        if not self._is_decisive(p_any):
            return f"The pairs were not tested. {_MIN_REPLICATES_MESSAGE}"
        if p_any <= SIGNIFICANCE_LEVEL:
            is_discrete = not {first_item, second_item} & set(self.numeric)
            return format_dependence_advice(first_item, second_item, is_discrete)
        return "No pair goes together more than chance allows."

    def _describe_invariance_tests(self) -> str:
        p_values = self.invariance["p"]
        noninvariant_items = [
            str(name) for name in p_values.index[2:] if p_values[name] <= SIGNIFICANCE_LEVEL
        ]
        weights_clause = "differ" if p_values.iloc[0] <= SIGNIFICANCE_LEVEL else "may be the same"
        if noninvariant_items or p_values.iloc[1] <= SIGNIFICANCE_LEVEL:
            examples = (
                f", most plainly {', '.join(noninvariant_items[:6])}" if noninvariant_items else ""
            )
            return (
                f"The items work differently in the groups{examples}, "
                "so their shares are not comparable as they stand."
            )
        items_clause = (
            "The items seem to work alike"
            if p_values.iloc[1:].notna().any()
            else "There are too few items to test whether they work alike"
        )
        return (
            f"{items_clause} in the groups. The groups' shares {weights_clause}; "
            "prevalence gives them with intervals."
        )


def _format_estimate(estimate: float, error: float) -> str:
    if not 0 < error < 1e-6:
        return f"{estimate:,.3f} ({error:,.3f})"
    return f"{format_to_precision(estimate, error)} ({error:.1e})"


def format_dependence_advice(first_item: str, second_item: str, is_discrete: bool = True) -> str:
    """Return the sentences that report local dependence of two items, and how to model it."""
    hint = (
        f"Model that with dependent=[({first_item!r}, {second_item!r})] "
        f'(--dependent "{first_item},{second_item}")'
    )
    if not is_discrete:
        hint = "Make both categorical, so that dependent= can model that, leave one out"
    return (
        f"{first_item!r} and {second_item!r} go together more than the classes explain. "
        f"{hint}, or try a larger K."
    )
