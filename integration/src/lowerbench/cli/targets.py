"""`lowerbench targets`."""

from argparse import ArgumentParser, Namespace

from lowerbench import targets
from lowerbench.cli.status import OK
from lowerbench.targets.install import install_command

HELP = "list the targets, and how to install missing ones"


def add_arguments(_: ArgumentParser) -> None:
    """It takes none."""


def execute(_: Namespace) -> int:
    for entry in targets.CATALOGUE:
        state = "installed" if entry.installed else f"needs {entry.add_on}"
        print(f"{entry.name:<14}{state:<21}{entry.summary}")
    for add_on in dict.fromkeys(entry.add_on for entry in targets.CATALOGUE if not entry.installed):
        print(f"\nInstall {add_on} with:\n  {install_command(add_on)}")
    return OK
