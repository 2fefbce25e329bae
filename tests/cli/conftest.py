"""Fixtures for the command-line tests."""

import json

import pytest

from urnmix.cli import main


@pytest.fixture
def run_cli(tmp_path, capsys, monkeypatch):
    """Return a function that runs a command in an empty directory and checks its exit status.

    The function returns stderr if `expected_status` is nonzero, and otherwise stdout, parsed as
    JSON if the command has `--json`.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(command, expected_status=0):
        with pytest.raises(SystemExit) as exit_info:
            main(command.split())
        stdout, stderr = capsys.readouterr()
        assert exit_info.value.code == expected_status, stderr
        if expected_status:
            assert stderr.count("Error:") == 1 and "Traceback" not in stderr
            return stderr
        return json.loads(stdout) if "--json" in command else stdout

    return run_command
