"""`lowerbench schema`."""

from argparse import ArgumentParser, Namespace

from lowerbench.cli.status import OK

HELP = "print the JSON Schema of report.json"


def add_arguments(_: ArgumentParser) -> None:
    """It takes none."""


def execute(_: Namespace) -> int:
    from lowerbench.report import storage

    print(storage.schema())
    return OK
