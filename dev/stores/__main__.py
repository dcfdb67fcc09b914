"""`python -m dev.stores install`: fetches the programs of the test stores."""

import sys

import click

from dev.stores import programs


@click.group()
def main() -> None:
    """Real storage for tests, with no route out. Needs root and FUSE."""


@main.command()
def install() -> None:
    """Fetch the programs from Debian and conda-forge."""
    if reason := programs.why_unsupported():
        sys.exit(f"Error: {reason}")
    programs.install()


main(prog_name="python -m dev.stores")
