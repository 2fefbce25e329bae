"""The JIT cache is invalidated by source edits, and kernels run without it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numba
import pytest

from urnmix.kernels import jit_cache
from urnmix.utils.progress_bars import report_progress

CALLEE = "from ..kernels.jit_cache import inlined\n@inlined\ndef value():\n    return {}\n"
CALLER = """from .callee import value
from ..kernels.jit_cache import kernel
@kernel
def call():
    return value()
"""
SCRIPT = "from project.inference.caller import call; print(call(), len(call.stats.cache_hits))"


@pytest.fixture
def package(tmp_path):
    """Create a package whose kernel inlines a function from another file."""
    directory = tmp_path / "project"
    for name in ("kernels", "inference"):
        (directory / name).mkdir(parents=True)
        (directory / name / "__init__.py").touch()
    shutil.copy(jit_cache.__file__, directory / "kernels")
    (directory / "inference/callee.py").write_text(CALLEE.format(1))
    (directory / "inference/caller.py").write_text(CALLER)
    return directory / "inference"


def run_kernel_in_subprocess(package, **overrides):
    """Return the kernel's result and its cache hit count, as strings, from a new process."""
    environment = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-B", "-c", SCRIPT]
    return subprocess.check_output(
        command, cwd=package.parents[1], env=environment | overrides, text=True
    ).split()


def test_editing_an_inlined_function_in_another_file_invalidates_the_cache(package):
    assert [run_kernel_in_subprocess(package) for _ in range(2)] == [["1", "0"], ["1", "1"]]
    (package / "callee.py").write_text(CALLEE.format(2))
    assert run_kernel_in_subprocess(package) == ["2", "0"]


def test_kernels_run_without_a_writable_cache_directory(package):
    # Unlike permissions, a regular file at this path also prevents root from creating the cache.
    blocking_file = Path(package, "__pycache__")
    blocking_file.touch()
    overrides = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], str(blocking_file))
    assert [run_kernel_in_subprocess(package, **overrides) for _ in range(2)] == [["1", "0"]] * 2


def test_progress_reports_compilation_once(capsys):
    with report_progress(True):
        assert [numba.njit(lambda value: value + 1)(1) for _ in range(2)] == [2, 2]
    assert capsys.readouterr().err.count("Compiling") == 1


def test_fit_of_a_small_table_compiles_nothing(tmp_path):
    table = "a,b,c,d,e\n" + "1,1,0,1,1\n0,0,1,0,0\n1,0,1,1,\n0,1,0,0,1\n" * 20
    (tmp_path / "answers.csv").write_text(table)
    command = [sys.executable, "-m", "urnmix", "fit", "answers.csv", "-k", "3", "--out", "fit"]
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True)
    assert (tmp_path / "fit/fit.nc").exists() and not list(tmp_path.rglob("*.nbi"))
