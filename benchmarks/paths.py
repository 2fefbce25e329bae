"""Timings of code paths against a reference commit, in new processes on the same data."""

import json
import subprocess
import tempfile
from pathlib import Path

from benchmarks import datasets
from benchmarks.harness import format_duration, format_ratio, run_python

REFERENCE_COMMIT = "ffb343f"
_REPORT_CASES = {
    "carcinoma": ["carcinoma/carcinoma.csv"],
    "housevotes84": ["housevotes84/housevotes84.csv", "--exclude", "party"],
    "lautenberg": ["lautenberg/docs.jsonl.gz"],
}

# Prints the median seconds of the expression in argv[2], after one call that loads compiled code.
_RUNNER = """
import statistics, sys, time, urnmix as um
exec(sys.argv[1])
seconds = []
for seed in range(1 + int(sys.argv[3])):
    start_time = time.perf_counter()
    quality = eval(sys.argv[2])
    seconds.append(time.perf_counter() - start_time)
print(statistics.median(seconds[1:]), quality)
"""


def iter_cases():
    """Yield a title, the code that reads `data`, the expression to time, and the repeat count."""

    def build_reader(name, arguments=""):
        return f"data = um.read({str(datasets.get_path(f'{name}/{name}.csv'))!r}, {arguments})"

    tables = {
        "carcinoma": build_reader("carcinoma"),
        "housevotes84": build_reader("housevotes84", "exclude='party'"),
    }
    for name, reader in tables.items():
        for k in (3, 7) if name == "housevotes84" else (3,):
            fit = f"um.fit_em(um.BernoulliMixture({k}), data, seed=seed).log_likelihood"
            yield f"`fit_em`, {name}, K={k}", reader, fit, 15
    for name, arguments, k in [("dietswap", "", 3), ("twins", "exclude='phenotype'", 4)]:
        loo = f"um.loo(um.sample(um.DirichletMultinomialMixture({k}), data, seed=seed)).elpd"
        yield f"`sample` and `loo`, {name}, K={k}", build_reader(name, arguments), loo, 1


def _build_row(name, old_seconds, new_seconds, old_quality="", new_quality=""):
    return {
        "Path": name,
        "Reference": format_duration(old_seconds),
        "Now": format_duration(new_seconds),
        "Ratio": format_ratio(old_seconds, new_seconds),
        "Its quality": old_quality,
        "Our quality": new_quality,
    }


def _run_warm_command(command, directory):
    """Return the seconds and the output of the second of two runs, as the first may compile."""
    return [run_python(*command, PYTHONPATH=str(directory)) for _ in range(2)][-1]


def compare_with_reference_commit():
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as old_root:
        archive = subprocess.check_output(["git", "archive", REFERENCE_COMMIT], cwd=root)
        subprocess.run(["tar", "-x", "-C", old_root], input=archive, check=True)
        for title, *arguments in iter_cases():
            command = "-P", "-W", "ignore", "-c", _RUNNER, *arguments
            seconds, qualities = zip(
                *(
                    map(float, run_python(*command, PYTHONPATH=str(directory))[1].split())
                    for directory in (old_root, root)
                )
            )
            yield _build_row(title, *seconds, *(f"{quality:,.1f}" for quality in qualities))
        for name, (path, *arguments) in _REPORT_CASES.items():
            with tempfile.TemporaryDirectory() as directory:
                command = "-P", "-m", "urnmix", "report", datasets.get_path(path), *arguments
                command += "-o", f"{directory}/report.html", "--overwrite", "--seed", "1", "--json"
                runs = [_run_warm_command(command, tree) for tree in (old_root, root)]
            choices = [f"K={json.loads(output)['best_k']}" for _, output in runs]
            yield _build_row(f"`urnmix report`, {name}", runs[0][0], runs[1][0], *choices)
        cold_seconds = []
        for directory in (old_root, root):
            with tempfile.TemporaryDirectory() as cache:
                command = "-P", "-m", "urnmix", "demo", "-q", "--out", f"{cache}/demo"
                environment = {"PYTHONPATH": str(directory), "NUMBA_CACHE_DIR": cache}
                cold_seconds.append(run_python(*command, **environment)[0])
        yield _build_row("The first `urnmix demo`", *cold_seconds)
