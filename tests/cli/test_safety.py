"""Tests that commands reject options without effect and never lose results."""

import errno
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from pages import read_page_data
from survey_cases import ITEMS, simulate_clustered_items

import urnmix as um
from urnmix.fitting.execution_context import use_execution_context
from urnmix.utils.atomic_write import write_atomically

COMMAND = [sys.executable, "-m", "urnmix"]


@pytest.fixture
def survey(tmp_path):
    rng = np.random.default_rng(0)
    frame = simulate_clustered_items(rng, 20).astype(int)
    frame[ITEMS].assign(party=frame["A"] ^ (rng.random(200) < 0.2)).to_csv(
        tmp_path / "votes.csv", index=False
    )
    frame.assign(wt=rng.uniform(1, 2, 200)).to_csv(tmp_path / "survey.csv", index=False)


@pytest.mark.parametrize(
    ("command", "flag"),
    [
        ("report saved votes.csv --exclude party", "--exclude"),
        ("report saved votes.csv --model categorical", "--model"),
        ("report saved votes.csv --seed 0", "--seed"),
        ("report saved -k 1-3", "-k"),
        ("report saved --sheet first", "--sheet"),
        ("describe saved --missing 9", "--missing"),
        ("prevalence saved --encoding utf-8", "--encoding"),
        ("choose-k votes.csv --no-documents", "--no-documents"),
        ("compare saved saved --loo --labels votes.csv party", "--labels"),
    ],
)
def test_option_without_effect_is_an_error(run_cli, survey, command, flag):
    run_cli("fit votes.csv -k 2 --effort low --out saved")
    assert f"{flag} would have no effect" in run_cli(command, 2)


def test_by_column_is_excluded_from_features(run_cli, survey, tmp_path):
    assert "200 rows × 6 features" in run_cli("report votes.csv -k 2,2 --by party --effort low")
    assert read_page_data(tmp_path / "report.html")["columns"][0]["name"] == "party"
    assert "no column 'parti'. Did you mean 'party'?" in run_cli(
        "report votes.csv --by parti -o b.html", 2
    )
    run_cli("fit votes.csv -k 2 --effort low --out saved")
    assert "is one of the features" in run_cli("report saved votes.csv --by party -o c.html", 2)


def test_survey_design_options(run_cli, survey):
    fit_command = "fit survey.csv -k 2 --effort low --survey-weights wt"
    assert "--no-sampling-units" in run_cli(f"{fit_command} --groups unit", 2)
    assert "20 groups has its own weights" in run_cli(
        f"{fit_command} --groups unit --no-sampling-units"
    )
    assert "has 20 sampling units" in run_cli(f"{fit_command} --sampling-units unit --out saved")
    assert "score tests" in run_cli("goodness-of-fit saved")
    assert "contradict" in run_cli(f"{fit_command} --sampling-units unit --no-sampling-units", 2)


def test_fit_is_saved_before_covariate_effects_are_computed(run_cli, survey, monkeypatch):
    def raise_interrupt(result):
        raise KeyboardInterrupt

    monkeypatch.setattr(um, "covariate_effects", raise_interrupt)
    with pytest.raises(AssertionError, match="Aborted"):
        run_cli("fit votes.csv -k 2 --covariate party --out saved")
    assert um.load("saved/fit.nc").k == 2 and Path("saved/memberships.csv").exists()


def test_one_of_two_concurrent_fits_fails(survey, tmp_path):
    commands = [[*COMMAND, "fit", "votes.csv", "-q", "--out", "saved", "-k", k] for k in "23"]
    processes = [
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) for command in commands
    ]
    statuses = [process.wait() for process in processes]
    assert sorted(statuses) == [0, 2]
    k = 2 + statuses.index(0)
    assert um.load(tmp_path / "saved/fit.nc").k == k
    assert (tmp_path / "saved/memberships.csv").read_text().count("p(") == k
    assert len(list((tmp_path / "saved").iterdir())) == 3


def test_file_created_during_write_is_not_overwritten(tmp_path):
    path = tmp_path / "result.nc"
    with (
        pytest.raises(um.DataError, match="exists"),
        write_atomically(path, False) as temporary_path,
    ):
        temporary_path.write_text("second")
        path.write_text("first")
    assert path.read_text() == "first" and list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform != "linux", reason="requires RLIMIT_FSIZE")
@pytest.mark.parametrize(
    "command", ["fit votes.csv -k 2", "choose-k votes.csv -k 2 --sampler none"]
)
def test_failed_write_is_an_error_and_leaves_no_partial_file(run_cli, survey, tmp_path, command):
    import resource

    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000))

    run_cli(command)  # fills the kernel cache, which the limited process could not write
    arguments = [*COMMAND, *command.split(), "--out", "saved"]
    process = subprocess.run(arguments, capture_output=True, text=True, preexec_fn=limit_file_size)
    assert process.returncode == 2 and "File too large" in process.stderr
    assert not list(tmp_path.rglob("*.partial")) and not list(tmp_path.rglob("*.nc"))


def test_save_reports_full_disk(tmp_path, monkeypatch):
    def raise_disk_full(path, content):
        raise OSError(errno.ENOSPC, "No space left on device")

    fit = um.fit_em(um.MultinomialMixture(1), [[1, 2], [3, 4]])
    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(um.DataError, match="No space left"):
        um.save(fit, tmp_path / "fit.nc")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="needs an interval timer")
def test_interrupt_in_kernel_raises_keyboard_interrupt():
    from urnmix.inference.unique_rows import deduplicate_rows

    matrix = um.read(np.random.default_rng(0).integers(3, size=(20_000, 12))).matrix
    deduplicate_rows(matrix)
    previous_handler = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.linspace(0.002, 0.02, 60):
            with pytest.raises(KeyboardInterrupt), use_execution_context(1, False):
                signal.setitimer(signal.ITIMER_REAL, delay)
                while True:
                    deduplicate_rows(matrix)
    finally:
        signal.signal(signal.SIGALRM, previous_handler)


@pytest.mark.parametrize(
    "option",
    [
        "--stem english",
        "--ngrams 2",
        "--min-df 3",
        "--sheet answers",
        "--ids votes.csv",
        "--no-wording",
        "--exact-weights",
    ],
)
def test_option_for_another_data_type_is_an_error(run_cli, survey, option):
    assert "would have no effect" in run_cli(f"fit votes.csv -k 2 {option}", 2)


def test_overwrite_renames_stale_contrast_file(run_cli, survey):
    run_cli("fit survey.csv -k 2 --effort low --exclude unit --exclude wt --out saved")
    run_cli("prevalence saved survey.csv --by unit --contrast 0 1 --out shares")
    run_cli("prevalence saved survey.csv --out shares --overwrite")
    assert (
        not Path("shares/contrast.csv").exists() and Path("shares/previous-contrast.csv").exists()
    )
