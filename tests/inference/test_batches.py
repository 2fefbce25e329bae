"""Steps on a batch of parameters equal the steps on each, with the dense or the compiled E-step."""

import numpy as np
import pandas as pd
import pytest
from cases import CONJUGATE_FAMILIES, build_model_frame, simulate_separated_clusters
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.special import log_softmax

import urnmix as um
from urnmix.inference.e_step import run_dense_e_step, run_sparse_e_step
from urnmix.inference.em.algorithm import run_em, run_em_batch
from urnmix.inference.em.initialization import initialize_randomly
from urnmix.inference.lookup_tables import FactoredDesign
from urnmix.models.blocks import Blocks


def build_bound_model(case, row_count):
    if case != "mixed":
        matrix = simulate_separated_clusters(case, row_count)[0]
        return build_model_frame(case(3), matrix).bound_model
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=row_count)
    columns = {name: rng.random(row_count) < 0.2 + 0.3 * labels for name in "abc"}
    frame = pd.DataFrame(columns).assign(n=rng.poisson(1 + 4 * labels), x=rng.normal(3 * labels))
    frame = frame.astype(float).mask(rng.random(frame.shape) < 0.1)
    model = um.MixedMixture(3, items={"n": "poisson", "x": "normal"}, dependent=[("a", "b")])
    return build_model_frame(model, frame).bound_model


@pytest.mark.parametrize("case", [*CONJUGATE_FAMILIES, "mixed"])
@pytest.mark.parametrize("row_count", [80, 3000])
@pytest.mark.parametrize("estimate", ["map", "ml"])
def test_batch_of_runs_equals_separate_runs(case, row_count, estimate):
    bound_model = build_bound_model(case, row_count)
    assert bound_model.supports_batches
    starts = initialize_randomly(bound_model, np.random.default_rng(1), (5,))
    for start, actual in zip(starts, run_em_batch(bound_model, starts, estimate, 1e-5, 12)):
        expected = run_em(bound_model, start, estimate, 1e-5, 12)
        np.testing.assert_allclose(actual.trace, expected.trace, rtol=1e-8)
        np.testing.assert_allclose(
            np.exp(actual.parameters), np.exp(expected.parameters), atol=1e-5
        )
        assert actual.converged == expected.converged
        assert np.diff(actual.trace).min() > -1e-8


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 11), st.booleans(), st.floats(0, 500))
def test_dense_e_step_equals_the_kernel(row_count, column_count, k, varies_by_row, scale):
    rng = np.random.default_rng(row_count)
    design = rng.poisson(0.7, (row_count, column_count)).astype(np.int32)
    arguments = (
        rng.integers(4, size=row_count).astype(float),
        rng.normal(size=(2, row_count if varies_by_row else 1, k)),
        rng.normal(0, scale, (2, column_count, k)),
        True,
    )
    actual = run_dense_e_step(design.astype(float), *arguments)
    expected = run_sparse_e_step(FactoredDesign.from_csr(sparse.csr_array(design)), *arguments)
    for actual_field, expected_field in zip(actual, expected):
        np.testing.assert_allclose(actual_field, expected_field, rtol=1e-9, atol=1e-9)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.sampled_from([1, 60]))
def test_block_softmax_matches_scipy_with_dense_and_sparse_indicators(sizes, repeats):
    blocks = Blocks(np.tile(sizes, repeats))
    logits = np.random.default_rng(0).normal(0, 400, (2, len(blocks.index), 3))
    parts = np.split(logits, blocks.bounds[1:-1], 1)
    expected = np.concatenate([log_softmax(part, 1) for part in parts], 1)
    np.testing.assert_allclose(blocks.compute_log_softmax(logits), expected, atol=1e-9)
