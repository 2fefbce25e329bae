"""Fitting and labelling shards on a Dask cluster."""

import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from urnmix.data.dataset import Dataset
from urnmix.data.levels import find_covering_rows
from urnmix.errors import InvalidArgumentError, UnsupportedCombinationError
from urnmix.fitting.initial_values import build_initial_parameters, get_inherited_names
from urnmix.fitting.point_fits import encode_for_estimate, prepare_priors
from urnmix.inference.em.distributed import ShardedRows, ShardGroup
from urnmix.inference.em.initialization import get_search_sample_size
from urnmix.inference.em.multistart import search_optimum
from urnmix.inference.em.optima import SearchResult
from urnmix.inference.em.options import EMOptions
from urnmix.inference.parallel import executor, progress
from urnmix.inference.parallel.dask_cluster import send_to_cluster
from urnmix.io.shards import Shards, as_shards, concatenate_shards, read_shard
from urnmix.preprocessing.encoders import ENCODERS, CountEncoder
from urnmix.preprocessing.mixed_encoder import NUMERIC_KINDS, infer_item_kinds
from urnmix.results.cluster_result import build_membership_table, get_cluster_names
from urnmix.results.fit import Fit
from urnmix.results.mixture_fit import ShardedFit
from urnmix.specifications.model import require_model
from urnmix.specifications.model_frame import ModelFrame
from urnmix.utils.atomic_write import require_writable, write_atomically

if TYPE_CHECKING:
    from distributed import Client


def _count_shard_rows(part: Any, read_options: dict[str, Any]) -> int:
    return len(read_shard(part, read_options))


def _sample_shard(
    part: Any, read_options: dict[str, Any], fraction: float, items: Any, seed: list[int]
) -> list[Dataset]:
    """Return a random ``fraction`` of a shard, and zero-weight rows with every level and group.

    ``items`` is False for count data, and a dict of the item kinds for a mixed table.
    """
    dataset = read_shard(part, read_options)
    random_rows = dataset.take(np.random.default_rng(seed).random(len(dataset)) < fraction)
    discrete_data = dataset
    if isinstance(items, dict):
        discrete_data = dataset.select_features(
            [
                name
                for name, kind in infer_item_kinds(dataset, items).items()
                if kind not in NUMERIC_KINDS
            ]
        )
    has_levels = items is not False and discrete_data.features
    covering_rows = dataset.take(find_covering_rows(discrete_data) if has_levels else [])
    for name in dataset.schema.get_columns("group"):
        covering_rows = concatenate_shards(
            [covering_rows, dataset.take(~dataset.other[name].duplicated().to_numpy())]
        )
    return [random_rows, replace(covering_rows, weights=np.zeros(len(covering_rows), np.int64))]


def _bind_shards(
    parts: list[Any], read_options: dict[str, Any], template: ModelFrame
) -> ShardGroup:
    return ShardGroup(
        [
            template.encode_new_rows(read_shard(part, read_options, template.encoder)).bound_mixture
            for part in parts
        ]
    )


def _summarize_group(group: ShardGroup) -> tuple[int, int, list[Any]]:
    """Return the numbers of observations and of blank rows, and each shard's column keys."""
    shards = group.shards
    blank_count = sum(round(shard.counts @ shard.family.find_blank_rows()) for shard in shards)
    column_keys = [shard.family.column_keys for shard in shards]
    return sum(shard.n_observations for shard in shards), blank_count, column_keys


def _set_column_keys(group: ShardGroup, keys: np.ndarray) -> ShardGroup:
    return ShardGroup(
        [replace(shard, family=shard.family.with_column_keys(keys)) for shard in group.shards]
    )


def _sample_shards(model: Any, shards: Shards, seed: int, client: Client) -> Dataset:
    """Return the random sample of rows on which the search runs."""
    from dask import delayed

    def run_tasks(tasks: list[Any]) -> list[Any]:
        return client.gather(client.compute(tasks))

    with progress.track_stage("Reading the shards", 2) as advance:
        row_count = sum(
            run_tasks([delayed(_count_shard_rows)(part, shards.settings) for part in shards.parts])
        )
        advance(1)
        fraction = get_search_sample_size(model.k) / row_count
        items = getattr(model, "items", ENCODERS[model.kind] is not CountEncoder)
        sample_shard = delayed(_sample_shard)
        samples = run_tasks(
            [
                sample_shard(part, shards.settings, fraction, items, [seed, index])
                for index, part in enumerate(shards.parts)
            ]
        )
    return concatenate_shards([dataset for pair in samples for dataset in pair])


def _load_shard_groups(model_frame: ModelFrame, shards: Shards, client: Client) -> list[Any]:
    """Start loading the shards, and return the futures: at most one `ShardGroup` per thread."""
    from dask import delayed

    thread_workers: list[Any] = [
        [worker] for worker, thread_count in client.nthreads().items() for _ in range(thread_count)
    ]
    if not thread_workers:  # an adaptive cluster may currently have no workers
        thread_workers = [None] * len(shards.parts)
    group_count = min(len(thread_workers), len(shards.parts))
    # Without `workers=`, Dask schedules every task on the worker that has their shared input.
    groups = []
    for index in range(group_count):
        template = delayed(model_frame.drop_rows(), traverse=False)
        task = delayed(_bind_shards)(shards.parts[index::group_count], shards.settings, template)
        workers = thread_workers[index]
        groups.append(client.compute(task, workers=workers, allow_other_workers=bool(workers)))
    return groups


def fit_shards(
    model: Any, shards: Shards, options: EMOptions, start: Any, seed: int, client: Client
) -> ShardedFit:
    """Search for the optimum on a random sample of the rows, then run EM on all rows."""
    require_model(model, "a fit to shards")
    if not isinstance(start, Fit | None):
        raise UnsupportedCombinationError("With shards, start must be a fit.")
    sampled_rows = _sample_shards(model, shards, seed, client)
    model_frame = prepare_priors(
        encode_for_estimate(model, options.estimate, sampled_rows), options.estimate
    )
    local_model = model_frame.bound_mixture
    family = local_model.family
    if local_model.group_effects and family.column_keys is not None:
        raise UnsupportedCombinationError(
            "On shards, this family takes groups only with wording=False (--no-wording)."
        )
    groups = _load_shard_groups(model_frame, shards, client)
    if start is None:
        rng = np.random.default_rng(seed)
        initial_parameters = search_optimum(local_model, options, rng).best.parameters
    else:
        initial_parameters = build_initial_parameters(model_frame, start)
    observation_counts, blank_counts, keys_by_group = zip(
        *client.gather(client.map(_summarize_group, groups))
    )
    if family.column_keys is not None:
        all_keys = np.unique(
            np.concatenate([keys for group_keys in keys_by_group for keys in group_keys])
        )
        family = family.with_column_keys(all_keys)
        groups = [client.submit(_set_column_keys, group, all_keys) for group in groups]
    sharded_model: Any = ShardedRows(replace(local_model, family=family), groups, client)
    optimum = options.run_em_with_progress("EM on all shards", sharded_model, initial_parameters)
    names = get_inherited_names(start, sharded_model, optimum.parameters)
    search_result = SearchResult.from_runs(sharded_model, optimum, np.array([optimum.objective]))
    start_time = time.perf_counter()
    total_log_likelihood = sharded_model.e_step(search_result.best.parameters).log_likelihood
    return ShardedFit.from_search_result(
        model_frame,
        search_result,
        seed,
        estimate=options.estimate,
        names=names,
        n_observations=sum(observation_counts),
        n_blank=sum(blank_counts),
        traffic=sharded_model.traffic,
        total_log_likelihood=total_log_likelihood,
        seconds_per_iteration=time.perf_counter() - start_time,
    )


def _write_shard_memberships(
    part: Any, read_options: dict[str, Any], fit: Fit, path: Path, overwrite: bool
) -> Path:
    with executor.limit_threads(1):
        model_frame = fit.model_frame.encode_new_rows(
            read_shard(part, read_options, fit.model_frame.encoder)
        )
        probabilities = fit.fitted_model.predict_proba(model_frame)
    table = build_membership_table(
        model_frame.ids, probabilities, get_cluster_names(fit.names, fit.k)
    )
    with write_atomically(path, overwrite) as temporary_path:
        table.to_parquet(temporary_path, index=False)
    return path


def write_memberships(
    fit: Fit,
    shards: Shards,
    folder: str | os.PathLike[str],
    *,
    client: "Client | None" = None,  # noqa: UP037 (inspect.signature evaluates annotations)
    overwrite: bool = False,
) -> list[Path]:
    """Write each partition's memberships to a separate Parquet file, on the worker that reads it.

    Without an id column, ``id`` is the row's position in its partition.

    Parameters
    ----------
    fit : Fit
        The fit that predicts the memberships.
    shards : Shards or Dask array
        The partitions, as `read_shards` returns them.
    folder : str or path
        The output directory.
    client : distributed.Client, optional
        A Dask cluster. By default, this process handles the partitions sequentially.
    overwrite : bool
        Whether to replace existing files.

    Returns
    -------
    list of Path
        The output files, in the order of the partitions.

    Examples
    --------
    >>> import numpy as np, pathlib, scipy.sparse
    >>> pathlib.Path("shards").mkdir()
    >>> for part in "ab":
    ...     scipy.sparse.save_npz(f"shards/{part}.npz", scipy.sparse.csr_array(9 * np.eye(2)))
    >>> fit = um.fit_em(um.MultinomialMixture(2), 9 * np.eye(2), seed=1)
    >>> [path.name for path in um.write_memberships(fit, um.read_shards("shards"), "out")]
    ['a.parquet', 'b.parquet']
    """
    partitions = as_shards(shards)
    if partitions is None:
        raise InvalidArgumentError("write_memberships needs read_shards(...) or a Dask array.")
    parts = partitions.parts
    read_options = partitions.settings
    paths = [Path(folder).resolve() / f"{name}.parquet" for name in partitions.get_part_names()]
    source_paths = {part for part in parts if isinstance(part, Path)}
    if len(set(paths)) < len(paths) or source_paths & set(paths):
        raise InvalidArgumentError(
            "These files would replace each other or the shards. Pick another folder."
        )
    require_writable(paths, overwrite)
    fit_without_rows = replace(fit, model_frame=fit.model_frame.drop_rows())
    if client is None:
        local_parts = (part if isinstance(part, Path) else part.compute() for part in parts)
        return [
            _write_shard_memberships(part, read_options, fit_without_rows, path, overwrite)
            for part, path in zip(local_parts, paths)
        ]
    from dask import delayed

    remote_fit = delayed(send_to_cluster(client, fit_without_rows))
    write_shard = delayed(_write_shard_memberships)
    tasks = [
        write_shard(part, read_options, remote_fit, path, overwrite)
        for part, path in zip(parts, paths)
    ]
    return client.gather(client.compute(tasks))
