"""Timings of the command line (cold and warm cache), of reading text, and of the HTML report."""

import platform
import shutil
import statistics
import tempfile
from pathlib import Path

import psutil
from sklearn.feature_extraction.text import CountVectorizer

import urnmix as um
from benchmarks import datasets
from benchmarks.harness import (
    format_duration,
    format_package_version,
    run_python,
    time_call,
    time_warm_call,
)

# Returns the milliseconds from the input event until the search results are laid out.
_SEARCH_SCRIPT = """text => {
    const field = document.getElementById("query"), start = performance.now();
    field.value = text;
    field.dispatchEvent(new Event("input"));
    document.body.offsetHeight;
    return performance.now() - start;
}"""


def describe_machine():
    lines = Path("/proc/cpuinfo").read_text().splitlines() if platform.system() == "Linux" else []
    name = next(
        (line.split(": ")[1] for line in lines if line.startswith("model name")),
        platform.processor(),
    )
    packages = ", ".join(map(format_package_version, ("numba", "numpy")))
    yield {
        "Processor": name,
        "Cores": psutil.cpu_count(),
        "Memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "Software": f"Python {platform.python_version()}, {packages}",
    }


def benchmark_command_line():
    table = datasets.get_path("carcinoma/carcinoma.csv")
    for title, arguments in {
        "--help": ["--help"],
        "fit carcinoma.csv -k 3": ["fit", table, "-k", 3, "-q"],
        "choose-k carcinoma.csv -k 1-4": ["choose-k", table, "-k", "1-4", "-q"],
        "demo": ["demo", "-q", "--overwrite", "--out"],
    }.items():
        with tempfile.TemporaryDirectory() as directory:
            python_arguments = ["-m", "urnmix", *arguments]
            if title == "demo":
                python_arguments.append(f"{directory}/demo")
            caches = {
                "NUMBA_CACHE_DIR": f"{directory}/numba",
                "MPLCONFIGDIR": f"{directory}/matplotlib",
            }
            cold_seconds, *warm_seconds = (
                run_python(*python_arguments, **caches)[0] for _ in range(3)
            )
        yield {
            "Command": f"`urnmix {title}`",
            "Cold": format_duration(cold_seconds),
            "Warm": format_duration(min(warm_seconds)),
        }


def benchmark_text_handling():
    def run_count_vectorizer():
        texts = [row["text"] for row in datasets.load_documents("20newsgroups")]
        return CountVectorizer(**datasets.VECTORIZER).fit_transform(texts)

    source = datasets.get_path("20newsgroups/docs.jsonl.gz")
    peer_seconds = time_call(run_count_vectorizer, 3)[0]
    urnmix_seconds = time_warm_call(lambda: um.read(source, min_df=5, max_df=0.5))[0]
    yield {
        "`read`": format_duration(urnmix_seconds),
        "`json` and `CountVectorizer`": format_duration(peer_seconds),
        "Ratio of times": f"{urnmix_seconds / peer_seconds:.2f}",
    }


def benchmark_report_in_browser():
    from playwright.sync_api import sync_playwright

    data = um.read(datasets.get_path("20newsgroups/docs.jsonl.gz"))
    options = {"sampler": "none", "effort": "low", "bootstrap": 2, "seed": 1}
    sweep = um.compare_k(um.MultinomialMixture(1), data, [10, 20, 40], **options)
    with tempfile.TemporaryDirectory() as directory, sync_playwright() as driver:
        seconds, path = time_call(lambda: um.report(sweep, data, f"{directory}/report.html"))
        page = driver.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        load_seconds = time_call(
            lambda: (page.goto(path.as_uri()), page.wait_for_selector("article"))
        )[0]
        queries = ["e", "space", "encrypt*", '"hard drive"', "god atheism", "absentword"]
        search_seconds = [page.evaluate(_SEARCH_SCRIPT, query) / 1000 for query in queries]
        yield {
            "Writing": format_duration(seconds),
            "File": f"{path.stat().st_size / 1e6:.0f} MB",
            "Opening": format_duration(load_seconds),
            "Median search": format_duration(statistics.median(search_seconds)),
            "Slowest search": format_duration(max(search_seconds)),
        }
