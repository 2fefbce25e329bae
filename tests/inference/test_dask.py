"""Distributed fitting on a multi-process Dask cluster bound to the loopback interface."""

import json
import os
import signal

import dask.array
import numpy as np
import pandas as pd
import pytest
from cases import parametrize_all_families, simulate_separated_clusters
from distributed import Client, LocalCluster
from scipy import sparse
from warning_filters import ignore_iteration_limit, ignore_short_chains

import urnmix as um
from urnmix.cli import main
from urnmix.inference.bound_model import BoundModel
from urnmix.inference.parallel.dask_cluster import DaskCluster, send_to_cluster


@pytest.fixture(scope="module")
def client():
    settings = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": None,
    }
    with LocalCluster(silence_logs=50, **settings) as cluster, Client(cluster) as client:
        yield client


def write_shards(data, directory):
    directory.mkdir()
    for index, part in enumerate(np.array_split(data, 5)):
        sparse.save_npz(directory / f"{index}.npz", sparse.csr_array(part))
    return um.read_shards(directory)


def build_initial_fit(model, data):
    return um.fit_em(model, data, search="random", restarts=1, max_iterations=0, seed=1)


@parametrize_all_families
@ignore_iteration_limit
def test_em_on_shards_matches_local_em(family, client, tmp_path, monkeypatch):
    # With this limit at 0, the search subsample has 600 rows.
    monkeypatch.setattr("urnmix.inference.em.initialization._SEARCHED_ROWS", 0)
    data = simulate_separated_clusters(family, 3000)[0]
    model = family(3, 0.5)
    data[-1, 0] = {"counts": 40, "binary": np.nan, "levels": 7}[family.kind]  # in one shard only
    shards = write_shards(data, tmp_path / "shards")
    start = build_initial_fit(model, data)
    local = um.fit_em(model, data, start=start)
    remote = um.fit_em(model, shards, start=start, client=client)
    assert len(remote.on_sample.ids) < 800 and remote.n_observations == 3000
    np.testing.assert_allclose(remote.trace[:6], local.trace[:6], rtol=1e-9)
    assert remote.log_likelihood == pytest.approx(local.log_likelihood, rel=1e-9)
    np.testing.assert_allclose(remote.components, local.components, rtol=1e-6)
    searched_fit = um.fit_em(model, shards, seed=1, effort="low", client=client)
    assert searched_fit.log_posterior == pytest.approx(local.log_posterior, rel=1e-9)
    paths = um.write_memberships(remote, shards, tmp_path / "out", client=client)
    table = pd.concat(map(pd.read_parquet, paths))
    np.testing.assert_allclose(table.iloc[:, 2:], local.responsibilities, atol=1e-6)
    um.save(remote, tmp_path / "fit.nc")
    assert str(um.load(tmp_path / "fit.nc")) == str(remote)


@ignore_iteration_limit
def test_em_on_dask_array_is_unchanged_by_killed_worker(client, monkeypatch):
    data = simulate_separated_clusters(um.MultinomialMixture, 2000)[0]
    model = um.MultinomialMixture(3, 0.5)
    blocks = dask.array.from_array(data, (300, -1)).map_blocks(sparse.csr_array)
    start = build_initial_fit(model, data)
    original_m_step = BoundModel.m_step
    steps = []
    baseline_fit = um.fit_em(model, blocks, start=start, client=client)
    worker_pid = next(iter(client.run(os.getpid).values()))

    def run_m_step_and_kill_worker(*arguments):
        steps.append(None)
        if len(steps) == 3:
            os.kill(worker_pid, signal.SIGKILL)
        return original_m_step(*arguments)

    monkeypatch.setattr(BoundModel, "m_step", run_m_step_and_kill_worker)
    interrupted_fit = um.fit_em(model, blocks, start=start, client=client)
    client.wait_for_workers(2, timeout=60)
    assert worker_pid not in client.run(os.getpid).values()
    np.testing.assert_array_equal(interrupted_fit.components, baseline_fit.components)
    assert um.fit_em(model, blocks, start=start).log_likelihood == pytest.approx(
        baseline_fit.log_likelihood, rel=1e-9
    )


@pytest.mark.long
@ignore_short_chains
def test_distributed_sweep_matches_local_and_sends_data_once(client, monkeypatch):
    data = um.MultinomialMixture(3).simulate(600, 300, seed=1).data
    sent_arrays = []

    def record_and_send(client, array):
        sent_arrays.append(array)
        return send_to_cluster(client, array)

    monkeypatch.setattr("urnmix.inference.parallel.dask_cluster.send_to_cluster", record_and_send)
    settings = {
        "draws": 60,
        "tune": 30,
        "chains": 2,
        "bootstrap": 2,
        "folds": 2,
        "effort": "low",
        "seed": 1,
    }
    remote = um.compare_k(um.MultinomialMixture(1), data, [1, 2, 3], client=client, **settings)
    local = um.compare_k(um.MultinomialMixture(1), data, [1, 2, 3], **settings)
    pd.testing.assert_frame_equal(remote.table, local.table, check_exact=True)
    assert sum(np.array_equal(array, data.matrix.indices) for array in sent_arrays) == 1
    posteriors = [
        um.sample(um.MultinomialMixture(2), data, draws=20, tune=5, seed=1, client=optional_client)
        for optional_client in (client, None)
    ]
    assert posteriors[0].posterior.equals(posteriors[1].posterior)


SWEEP_OPTIONS = {"draws": 40, "tune": 20, "chains": 2, "bootstrap": 2, "effort": "low", "seed": 1}


def compute_sweep_table(client):
    data = um.MultinomialMixture(3).simulate(600, 300, seed=1).data
    return um.compare_k(
        um.MultinomialMixture(1), data, [2, 3], client=client, **SWEEP_OPTIONS
    ).table


@pytest.mark.long
@ignore_short_chains
def test_sweep_recovers_from_loss_of_all_workers(client, monkeypatch):
    calls = []
    original_map = DaskCluster.map

    def map_and_kill_workers(*arguments):
        calls.append(None)
        if len(calls) == 2:
            for worker_pid in client.run(os.getpid).values():
                os.kill(worker_pid, signal.SIGKILL)
        return original_map(*arguments)

    monkeypatch.setattr(DaskCluster, "map", map_and_kill_workers)
    pd.testing.assert_frame_equal(
        compute_sweep_table(client), compute_sweep_table(None), check_exact=True
    )
    client.wait_for_workers(2, timeout=60)
    assert len(calls) > 2


@pytest.mark.long
@ignore_short_chains
def test_adaptive_cluster_without_initial_workers_matches_local(tmp_path):
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with LocalCluster(n_workers=0, threads_per_worker=1, **cluster_options) as cluster:
        cluster.adapt(minimum=0, maximum=2)
        with Client(cluster, set_as_default=False) as client:
            pd.testing.assert_frame_equal(
                compute_sweep_table(client), compute_sweep_table(None), check_exact=True
            )
            data = simulate_separated_clusters(um.MultinomialMixture, 2000)[0]
            model = um.MultinomialMixture(3, 0.5)
            remote = um.fit_em(
                model, write_shards(data, tmp_path / "shards"), seed=1, client=client
            )
    assert remote.log_posterior == pytest.approx(um.fit_em(model, data).log_posterior, rel=1e-9)


def test_cli_fits_parquet_shards(client, tmp_path, capsys):
    frame = pd.DataFrame(simulate_separated_clusters(um.MultinomialMixture, 300)[0]).add_prefix("w")
    (tmp_path / "shards").mkdir()
    for index in range(3):
        frame[index::3].assign(id=frame.index[index::3]).to_parquet(
            tmp_path / "shards" / f"{index}.parquet", index=False
        )
    options = (
        f"-k 3 --model multinomial --id id --seed 1 --json --scheduler {client.scheduler.address}"
    )
    with pytest.raises(SystemExit) as exit_info:
        main(["fit", str(tmp_path / "shards"), "--out", str(tmp_path / "out"), *options.split()])
    assert exit_info.value.code == 0 and json.loads(capsys.readouterr().out)["n_rows"] == 300
    table = pd.read_parquet(tmp_path / "out" / "memberships").set_index("id")
    assert (
        um.compare_partitions(
            table["cluster"], um.fit_em(um.MultinomialMixture(3), frame)
        ).ari.iloc[0, 1]
        == 1
    )


def test_error_names_corrupt_shard(client, tmp_path):
    shards = write_shards(np.ones((10, 3)), tmp_path / "shards")
    (tmp_path / "shards" / "3.npz").write_bytes(b"cut")
    with pytest.raises(um.DataError, match=r"3\.npz"):
        um.fit_em(um.MultinomialMixture(2), shards, client=client)


def test_groups_on_shards_and_workers_match_local_fit(client, tmp_path):
    data = simulate_separated_clusters(um.MultinomialMixture, 600)[0].astype(int)
    group = np.arange(600) // 100
    data[group == 2, 0] += 9
    frame = pd.DataFrame(data).add_prefix("word").assign(author=[f"a{n}" for n in group])
    for part in range(3):
        frame[200 * part : 200 * part + 200].to_parquet(tmp_path / f"{part}.parquet", index=False)
    model = um.MultinomialMixture(3, 0.5, group_concentration=5)
    settings = {"effort": "low", "seed": 1}
    local = um.fit_em(model, um.read(frame, groups="author"), **settings)
    for rows in (um.read(frame, groups="author"), um.read_shards(tmp_path, groups="author")):
        fit = um.fit_em(model, rows, client=client, **settings)
        assert fit.log_posterior == pytest.approx(local.log_posterior, abs=1e-4)
        np.testing.assert_allclose(fit.group_weights, local.group_weights, atol=1e-4)


def test_mixed_items_on_shards_match_local_fit(client, tmp_path):
    rows, truth = simulate_separated_clusters(um.BernoulliMixture, 300, k=2, feature_count=3)
    frame = pd.DataFrame(rows).add_prefix("q")
    frame["size"] = np.random.default_rng(0).normal(3 * truth.labels)
    for part in range(2):
        frame[part::2].to_parquet(tmp_path / f"{part}.parquet", index=False)
    model = um.MixedMixture(2)
    settings = {"effort": "low", "seed": 1}
    fit = um.fit_em(model, um.read_shards(tmp_path), client=client, **settings)
    np.testing.assert_allclose(
        fit.components, um.fit_em(model, frame, **settings).components, atol=1e-4
    )
