"""The command-line interface.

Slow imports are deferred to the command bodies, so that --help returns immediately.
"""

import io
import os
import sys
import warnings
from typing import Any

import click

from urnmix import __version__
from urnmix.cli import diagnostic_commands, fit_commands, postestimation_commands, result_commands
from urnmix.errors import ConvergenceWarning, DataError, DataWarning


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="urnmix")
def commands() -> None:
    """Bayesian clustering of documents, survey items and counts.

    \b
    Examples:
      urnmix demo
      urnmix fit answers.csv -k 3 --out three
      urnmix choose-k releases/ --out themes
      urnmix report releases/
    """


for module in (fit_commands, result_commands, postestimation_commands, diagnostic_commands):
    for command in vars(module).values():
        if isinstance(command, click.Command):
            commands.add_command(command)


def _print_to_stderr(severity: str, message: object) -> None:
    from urnmix.utils.formatting import escape_control_characters

    click.echo(f"{severity}: {escape_control_characters(message)}", err=True)


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user error prints one message, without a traceback, and exits with 2."""

    def show_warning(message: Warning | str, category: type, *args: Any, **kwargs: Any) -> None:
        if issubclass(category, DataWarning | ConvergenceWarning):
            _print_to_stderr("Warning", message)

    # Otherwise OpenBLAS's idle threads busy-wait while it loads.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # The encoding of stdout may not cover every character in the user's data.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        try:
            commands(arguments, prog_name="urnmix")
        except DataError as error:
            _print_to_stderr("Error", error)
            sys.exit(2)
        except MemoryError:
            _print_to_stderr(
                "Error", "The machine ran out of memory. Use fewer clusters, features or draws."
            )
            sys.exit(2)
