"""Reference values computed by enumeration and SciPy, independently of the urnmix code."""

import itertools
from functools import cache

import arviz as az
import numpy as np
from scipy import stats
from scipy.special import gammaln, logsumexp

import urnmix as um


def compute_row_log_probabilities(family, data, components, precision=None):
    """Return log p(row | cluster), with shape (rows, K)."""
    if family is um.MultinomialMixture:
        return np.array([stats.multinomial.logpmf(row, row.sum(), components) for row in data])
    if family is um.DirichletMultinomialMixture:
        alpha = components * precision[:, None]
        return np.array([stats.dirichlet_multinomial.logpmf(row, alpha, row.sum()) for row in data])
    if family is um.BernoulliMixture:
        return np.nansum(stats.bernoulli.logpmf(data[:, None], components), 2)
    return encode_one_hot(data)[0] @ np.log(components).T


def encode_one_hot(data):
    """Return one indicator column per level of each item, and each column's item index."""
    levels = [(j, v) for j, cells in enumerate(data.T) for v in np.unique(cells[cells == cells])]
    return np.array([data[:, j] == v for j, v in levels], float).T, np.array(levels)[:, 0]


class Enumeration:
    """The exact posterior of a conjugate mixture on a few rows."""

    def __init__(self, family, data, concentration, weight_concentration=1.0):
        self.concentration = concentration
        self.gamma = weight_concentration
        self.row_count = len(data)
        if family is um.MultinomialMixture:
            self.counts = data
            self.block_indices = np.zeros(data.shape[1])
            self.log_coefficients = gammaln(data.sum(1) + 1) - gammaln(data + 1).sum(1)
        else:
            self.counts, self.block_indices = encode_one_hot(data)
            self.log_coefficients = np.zeros(len(data))
        self.compute_log_marginal = cache(self._compute_log_marginal)

    def _compute_log_marginal(self, members):
        """Return the log marginal likelihood of the row indices `members` as one cluster."""
        totals = self.counts[list(members)].sum(0)
        result = self.log_coefficients[list(members)].sum()
        for block in np.unique(self.block_indices):
            block_totals = totals[self.block_indices == block]
            prior_total = self.concentration * len(block_totals)
            result += (
                gammaln(block_totals + self.concentration) - gammaln(self.concentration)
            ).sum()
            result -= gammaln(block_totals.sum() + prior_total) - gammaln(prior_total)
        return result

    def compute_log_joint(self, k, rows=None):
        """Return all labelings of `rows` (default: all), and log p(rows, labels) of each."""
        rows = np.arange(self.row_count) if rows is None else np.array(rows)
        labelings = np.array(list(itertools.product(range(k), repeat=len(rows))))
        log_probabilities = [
            sum(
                self.compute_log_marginal(tuple(rows[labels == c]))
                + gammaln((labels == c).sum() + self.gamma)
                for c in range(k)
            )
            for labels in labelings
        ]
        prior = gammaln(k * self.gamma) - gammaln(k * self.gamma + len(rows))
        return labelings, np.array(log_probabilities) + prior - k * gammaln(self.gamma)

    def compute_labeling_posterior(self, k):
        """Return all labelings and their posterior probabilities."""
        labelings, log_probabilities = self.compute_log_joint(k)
        return labelings, np.exp(log_probabilities - logsumexp(log_probabilities))

    def compute_coclustering(self, k):
        """Return P(z_i = z_j) for each pair of rows i < j."""
        labelings, probabilities = self.compute_labeling_posterior(k)
        return probabilities @ compute_pair_indicators(labelings)

    def compute_label_invariant_moments(self, k):
        """Return E[Σ_k π_k θ_k] for each level, and E[Σ_k π_k²]. Both are label-invariant."""
        total, squares = 0.0, 0.0
        for labels, probability in zip(*self.compute_labeling_posterior(k)):
            is_member = labels == np.arange(k)[:, None]
            pseudo_counts = is_member @ self.counts + self.concentration
            sizes = is_member.sum(1) + self.gamma
            means = pseudo_counts / (
                pseudo_counts @ (self.block_indices[:, None] == self.block_indices)
            )
            total = total + probability * sizes @ means / sizes.sum()
            squares += probability * (sizes * (sizes + 1)).sum() / (sizes.sum() * (sizes.sum() + 1))
        return total, squares

    def compute_pointwise_loo(self, k):
        """Return the leave-one-out log predictive density of each row."""
        log_evidence = logsumexp(self.compute_log_joint(k)[1])
        rows = np.arange(self.row_count)
        return np.array(
            [
                log_evidence - logsumexp(self.compute_log_joint(k, np.delete(rows, i))[1])
                for i in rows
            ]
        )

    def sum_partition_weights(self, log_weight):
        """Return the total weight of the partitions with t blocks, for t = 1..row_count.

        The weight of a partition is Π marginal likelihood × exp(log_weight(size)) over its blocks.
        """
        totals = np.zeros(self.row_count)
        for blocks in iter_partitions(tuple(range(self.row_count))):
            totals[len(blocks) - 1] += np.exp(
                sum(self.compute_log_marginal(b) + log_weight(len(b)) for b in blocks)
            )
        return totals

    def compute_k_and_occupied_posteriors(self, prior):
        """Return P(K | data) and P(occupied | data) under a prior on 1..len(prior)."""
        sums = self.sum_partition_weights(
            lambda size: gammaln(size + self.gamma) - gammaln(self.gamma)
        )
        table = np.zeros((len(prior), max(self.row_count, len(prior))))
        for k, prior_probability in enumerate(prior, 1):
            scale = np.exp(gammaln(k * self.gamma) - gammaln(k * self.gamma + self.row_count))
            for t in range(1, min(k, self.row_count) + 1):
                table[k - 1, t - 1] = (
                    prior_probability * scale * np.prod(np.arange(k - t + 1.0, k + 1)) * sums[t - 1]
                )
        return table.sum(1) / table.sum(), table.sum(0)[: len(prior)] / table.sum()


def iter_partitions(rows):
    """Yield every set partition of the tuple `rows`, as a list of tuples."""
    if not rows:
        yield []
        return
    for partition in iter_partitions(rows[1:]):
        yield [rows[:1], *partition]
        for index, block in enumerate(partition):
            yield [*partition[:index], rows[:1] + block, *partition[index + 1 :]]


def compute_pair_indicators(labels):
    """Return 1.0 for each pair of rows i < j with equal labels, and 0.0 for the others."""
    first_indices, second_indices = np.triu_indices(labels.shape[-1], 1)
    return (labels[..., first_indices] == labels[..., second_indices]).astype(float)


def compute_mcse(series):
    """Return the MCSE of each quantity in `series`, of shape (chain, draw, quantity)."""
    return np.array([az.mcse(series[..., n]) for n in range(series.shape[-1])], float)


def compute_max_standardized_error(series, exact):
    """Return the maximum of |mean - exact| / MCSE for `series` of shape (chain, draw, quantity)."""
    return np.max(np.abs(series.mean((0, 1)) - exact) / compute_mcse(series))
