"""A change of variables that shortens long left tails: λ = center + u − stretch·softplus(−u).

The log of a Gamma(s) variable with s < 1 has a left tail of length 1/s, and a density that falls
steeply on the right. The steep side forces NUTS to use a small step size, so that crossing the tail
takes many steps.
"""

from typing import NamedTuple

import numpy as np

from urnmix.inference.bound_model import BoundModel
from urnmix.kernels.jit_cache import jitable


class TailTransform(NamedTuple):
    """The coefficients of the change of variables, with one entry per free parameter."""

    center: np.ndarray
    stretch: np.ndarray
    origin: np.ndarray  # the u at which a chain starts

    @classmethod
    def from_mode(
        cls, bound_model: BoundModel, mode: np.ndarray, free: np.ndarray
    ) -> TailTransform:
        """Build the transform for the ``free`` indices from the Fisher information at ``mode``."""
        state = bound_model.e_step(mode)
        stretch = np.zeros(mode.shape)
        information = bound_model.compute_information(mode, state)
        if information is not None:
            bound_model.split_parameters(stretch)[1][:] = np.maximum(1 / information[0] - 1, 0)
        mode, stretch = mode.take(free), stretch.take(free)
        origin = np.where(stretch > 0, np.log1p(stretch) / 2, mode)
        return cls((mode + 1) * (stretch > 0), stretch, origin)


@jitable
def apply_tail_transform(
    transform: TailTransform, position: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return λ at u = ``position``, and its first and second derivatives."""
    softplus = np.logaddexp(0.0, -position)
    sigmoid = np.exp(-softplus)
    extra_derivative = transform.stretch * (1 - sigmoid)
    return (
        transform.center + position - transform.stretch * softplus,
        1 + extra_derivative,
        -extra_derivative * sigmoid,
    )
