"""Resource limits: CPU cores and memory."""

import subprocess
import sys
import time

import numpy as np
import pytest
from scipy import sparse

import urnmix as um
from urnmix.utils import memory

ULIMIT_SCRIPT = """
import resource, psutil, scipy.sparse, urnmix as um
model, data = um.MultinomialMixture(200), scipy.sparse.eye_array(400, 200_000, dtype=int).tocsr()
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2 * 10**9,) * 2)
try:
    um.fit_em(model, data)
except um.DataError as error:
    print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="ulimit -v requires Linux")
def test_fit_exceeding_ulimit_raises():
    process = subprocess.run([sys.executable, "-c", ULIMIT_SCRIPT], capture_output=True, text=True)
    assert "A fit with K=200 needs about" in process.stdout, process.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups require Linux")
@pytest.mark.parametrize(
    ("cgroup", "files", "is_limited"),
    [
        ("0::/", {"memory.max": 10**8}, True),
        ("0::/jobs/one", {"jobs/memory.max": 10**8, "jobs/one/memory.max": "max"}, True),
        ("4:memory:/jobs/one", {"memory/jobs/memory.limit_in_bytes": 10**8}, True),
        ("4:memory:/docker/host-path", {"memory/memory.limit_in_bytes": 10**8}, True),
        ("0::/", {"memory.low": 10**8, "memory.max": "max"}, False),
        ("4:memory:/", {"memory/memory.soft_limit_in_bytes": 10**8}, False),
        ("0::/jobs/one", {"jobs/two/memory.max": 10**8}, False),
    ],
)
def test_only_hard_cgroup_limits_apply(monkeypatch, tmp_path, cgroup, files, is_limited):
    for name, content in (files | {"cgroup": cgroup}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(memory, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert (memory.get_available_bytes() < 10**8) == is_limited
    if is_limited:
        with pytest.raises(um.DataError, match=r"but 0\.0 GB are free"):
            um.fit_em(um.MultinomialMixture(200), np.eye(400, 10_000, dtype=int))


def test_shard_vocabulary_is_read_on_client(tmp_path, monkeypatch):
    for directory, words in [("client", "tax\nriver\n"), ("worker", "other\nwords\n")]:
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "words.txt").write_text(words)
    sparse.save_npz(tmp_path / "part.npz", sparse.csr_array(np.eye(2, dtype=int)))
    monkeypatch.chdir(tmp_path / "client")
    shards = um.read_shards(tmp_path, vocabulary="words.txt")
    monkeypatch.chdir(tmp_path / "worker")
    assert shards.load_dataset().features == ["tax", "river"]


def test_one_job_keeps_other_threads_idle():
    data = um.BernoulliMixture(3).simulate(3000, 100, seed=1).data
    fit = um.fit_em(um.BernoulliMixture(3), data, effort="low", seed=1, jobs=1)
    process_start_time = time.process_time()
    thread_start_time = time.thread_time()
    um.goodness_of_fit(fit, replicates=20, jobs=1)
    assert time.process_time() - process_start_time < 1.1 * (time.thread_time() - thread_start_time)
