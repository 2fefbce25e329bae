"""Timing utilities, subprocess runners, and the writer of benchmark tables in docs/."""

import os
import re
import statistics
import subprocess
import sys
import time
import traceback
import warnings
from importlib.metadata import version
from pathlib import Path

PEERS = Path(__file__).parents[1] / ".peers"  # environments created by `make bench`
DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def time_call(function, repeats=1):
    """Return the median duration in seconds of `repeats` calls, and the last result."""
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = function()
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds), result


def time_warm_call(function, repeats=3):
    """Return the result of `time_call` after a warm-up call that loads the compiled code."""
    function()
    return time_call(function, repeats)


def format_duration(seconds):
    if seconds >= 999:
        return f"{seconds / 60:.0f} min"
    return f"{seconds * 1000:.3g} ms" if seconds < 0.999 else f"{seconds:.3g} s"


def format_package_version(package):
    return f"{package} {version(package)}"


def format_ratio(numerator, denominator):
    decimals = 1 if numerator < 20 * denominator else 0
    return f"{numerator / denominator:,.{decimals}f}×"


def build_comparison_row(case, peer, peer_seconds, urnmix_seconds, peer_quality, urnmix_quality):
    """Return a table row that compares a peer's time and quality with urnmix's."""
    return {
        "Case": case,
        "Peer": peer,
        "Peer's time": format_duration(peer_seconds),
        "urnmix": format_duration(urnmix_seconds),
        "Ratio": format_ratio(peer_seconds, urnmix_seconds),
        "Peer's quality": peer_quality,
        "Our quality": urnmix_quality,
    }


def run_python(*arguments, **environment):
    """Run Python in a subprocess and return its duration in seconds and its stdout."""
    command = [sys.executable, *map(str, arguments)]
    return time_call(
        lambda: subprocess.check_output(command, env=os.environ | environment, text=True)
    )


def get_peak_memory():
    """Return this process's peak RSS in bytes. `getrusage` would include the parent's peak."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def run_peer(name, *arguments):
    """Run the script of peer `name` in its environment and return the fields of its stdout."""
    script = Path(__file__).parent / f"peers/{name}_fit.py"
    command = map(str, [PEERS / name / "bin/python", script, *arguments])
    return subprocess.check_output(command, text=True).split()


def run_r(script):
    """Run `script` in R and return the fields of the last line of its stdout."""
    process = subprocess.run(["Rscript", "-e", script], capture_output=True, text=True, check=True)
    return process.stdout.splitlines()[-1].split()


def write_table(name, rows):
    """Write `rows` as a table between the markers <!-- name --> and <!-- end --> in the docs."""
    lines = [rows[0].keys(), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    table = "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
    pattern = re.compile(f"(<!-- {name} -->\n).*?(<!-- end -->)", re.S)
    for page in DOCS_DIRECTORY.glob("*.md"):
        text = page.read_text()
        if pattern.search(text):
            page.write_text(pattern.sub(lambda match: f"{match[1]}{table}\n{match[2]}", text))


def run_all(tables):
    """Generate the tables named on the command line, or all of them.

    `tables` maps each table identifier, as used in the docs' markers, to a generator of rows.
    """
    warnings.simplefilter("ignore")
    failed_tables = []
    for name in sys.argv[1:] or tables:
        print(time.strftime("%H:%M:%S"), name, flush=True)
        try:
            rows = []
            for row in tables[name]():
                print(row, flush=True)
                rows.append(row)
            write_table(name, rows)
        except Exception:  # a failing peer must not prevent the remaining tables
            traceback.print_exc()
            rows = [{"Passed": "NO"}]
        if any(row.get("Passed") == "NO" for row in rows):
            failed_tables.append(name)
    if failed_tables:
        raise SystemExit(f"Some rows did not pass, in: {', '.join(failed_tables)}.")
