"""EM on rows that are stored on Dask workers. Only parameters and statistics are transferred."""

from dataclasses import dataclass
from functools import cached_property
from itertools import batched
from typing import Any

import numpy as np

from urnmix.inference.bound_mixture import BoundMixture
from urnmix.inference.bound_model import EStepResult
from urnmix.inference.parallel.dask_cluster import send_to_cluster

_FAN_IN = 8  # number of results that one reduction task sums


@dataclass(frozen=True)
class ShardGroup:
    """The shards that one task processes, each as a bound mixture."""

    shards: list[BoundMixture]

    def __sizeof__(self) -> int:
        """Return the approximate size in bytes.

        Dask reads it before it moves a task to another worker, and would otherwise move the rows.
        """
        return sum(8 * shard.family.design.nnz + 30 * len(shard.counts) for shard in self.shards)


@dataclass(frozen=True)
class ShardedRows:
    """A bound model that distributes its E-step, and delegates everything else to ``local``.

    Attributes
    ----------
    groups : list of futures
        Each is a `ShardGroup` with the same columns as ``local``.
    """

    local: BoundMixture
    groups: list[Any]
    client: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.local, name)

    def e_step(self, parameters: np.ndarray, rows: bool = False) -> EStepResult:
        """Return the expected sufficient statistics of all shards. ``rows`` is ignored."""
        client = self.client
        remote_parameters = send_to_cluster(client, parameters)
        futures = [
            client.submit(_run_group_e_step, group, remote_parameters, pure=False)
            for group in self.groups
        ]
        while len(futures) > _FAN_IN:
            batches = batched(futures, _FAN_IN)
            futures = [client.submit(_sum_results, *batch, pure=False) for batch in batches]
        return _sum_results(*client.gather(futures))

    @cached_property
    def traffic(self) -> int:
        """The approximate number of bytes that one E-step transfers."""
        values_per_cluster = 2 * self.size + len(self.groups) * (self.size + self.design.shape[1])
        return 8 * self.k * values_per_cluster


def _sum_results(*results: EStepResult) -> EStepResult:
    totals: list[Any] = [sum(field) for field in list(zip(*results))[:4]]
    return EStepResult(*totals)


def _run_group_e_step(group: ShardGroup, parameters: np.ndarray) -> EStepResult:
    parameters = np.require(parameters, requirements=["C", "W"])
    total = group.shards[0].e_step(parameters, sliced=False)
    for shard in group.shards[1:]:
        total = _sum_results(total, shard.e_step(parameters, sliced=False))
    return _sum_results(total)  # drops the per-row fields
