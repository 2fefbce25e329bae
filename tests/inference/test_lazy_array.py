"""`LazyTake` behaves as the array that it stands for."""

import numpy as np
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

from urnmix.inference.lazy_array import LazyTake

SOURCE = np.arange(24.0).reshape(2, 3, 4)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=9), st.slices(3), st.slices(9))
def test_slices_and_reductions_match_numpy(indices, draws, rows):
    actual, expected = (
        xr.DataArray(values, dims=("chain", "draw", "row")).isel(draw=draws, row=rows)
        for values in (LazyTake(SOURCE, np.array(indices)), SOURCE[..., indices])
    )
    xr.testing.assert_equal((2 * actual).sum("draw"), (2 * expected).sum("draw"))
    np.testing.assert_array_equal(actual.values, expected.values)
