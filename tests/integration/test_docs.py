"""Tests that the documentation's code examples run, and that its names and links are valid."""

import doctest
import os
import re
import shutil
from pathlib import Path

import pytest
from matplotlib import pyplot

import urnmix as um
from urnmix.cli import commands

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
DATASET_BY_PAGE = {"tutorial-surveys.md": "cheating", "tutorial-pymc.md": "dentistry"}


def extract_code(page):
    """Return the page's Python blocks. Slow tutorial blocks, tagged `py`, need URNMIX_SLOW_DOCS."""
    language_pattern = (
        "py(?:thon)?"
        if page.name in DATASET_BY_PAGE and "URNMIX_SLOW_DOCS" in os.environ
        else "python"
    )
    return "\n".join(
        re.findall(rf"^```{language_pattern}\n(.*?)^```", page.read_text(), re.S | re.M)
    )


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code(page)], ids=lambda page: page.name
)
def test_examples_run(page, tmp_path, monkeypatch, capsys, request):
    name = DATASET_BY_PAGE.get(page.name)
    if name:
        shutil.copy(request.getfixturevalue("real") / name / f"{name}.csv", tmp_path)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    exec(compile(extract_code(page), page.name, "exec"), namespace)
    pyplot.close("all")
    output = capsys.readouterr().out
    assert bool(output) == ("print(" in extract_code(page))
    assert not re.search(r"\bnan\b| object at 0x", output), output


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "name", [name for name in um.__all__ if not name.endswith(("Error", "Warning"))]
)
def test_public_name_has_passing_doctest(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner()
    for example in doctest.DocTestFinder().find(getattr(um, name), globs={"um": um}):
        runner.run(example)
    assert runner.tries and not runner.failures


def test_public_names_and_commands_are_documented_and_links_resolve():
    reference = "".join(page.read_text() for page in (ROOT / "docs/api").glob("*.md"))
    documented_names = re.findall(r"^::: .*\.(\w+)$", reference, re.M)
    cli_page = (ROOT / "docs/command-line.md").read_text()
    assert [
        name for name in um.__all__ if name not in documented_names or not getattr(um, name).__doc__
    ] == []
    assert [name for name in commands.commands if f"`{name}" not in cli_page] == []
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)


def test_documented_command_options_exist():
    text = "".join(page.read_text() for page in PAGES)
    shell_code = "".join(re.findall(r"^```(?:sh|console)\n(.*?)^```", text, re.S | re.M))
    invocations = re.findall(r"^(?:\$ )?urnmix ([a-z-]+)([^#\n]*)", shell_code, re.M)
    assert invocations
    for name, arguments in invocations:
        options = {flag for option in commands.commands[name].params for flag in option.opts}
        assert {word for word in arguments.split() if word.startswith("-")} <= options, (
            name,
            arguments,
        )
