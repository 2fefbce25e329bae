"""Test configuration, and fixtures that load real data sets."""

import os
from pathlib import Path

import matplotlib
import pytest
from hypothesis import HealthCheck, settings
from published_tables import get_pattern_counts, get_responses

import urnmix as um

matplotlib.use("Agg")
os.environ.setdefault("PYTENSOR_FLAGS", "cxx=")  # C compilation is slower for small graphs
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def real():
    """Return the directory of real data sets, or skip the test if it is unavailable."""
    if not Path(os.environ.get("URNMIX_DATA", "/nowhere"), "carcinoma").is_dir():
        pytest.skip("URNMIX_DATA does not name the directory of real data sets")
    return Path(os.environ["URNMIX_DATA"])


@pytest.fixture(scope="session")
def carcinoma():
    return um.read(get_responses("carcinoma"))


@pytest.fixture(scope="session")
def twins(real):
    return um.read(real / "twins/twins.csv", id="sample", exclude="phenotype")


@pytest.fixture(scope="session")
def flake(real):
    stop_words = (real / "flake/course_stopwords.txt").read_text().split()
    return um.read(real / "flake/counts.mtx.gz", exclude=stop_words).take(slice(602))


@pytest.fixture(scope="session")
def dentistry():
    return um.read(get_pattern_counts("dentistry"), weights="n")
