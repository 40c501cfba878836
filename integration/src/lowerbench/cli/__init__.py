"""The `lowerbench` command.

Each subcommand is a module with `HELP`, `execute(options)` and, if it takes any, `add_arguments`.
`execute` returns the exit status. It imports what is slow by itself, so that help is instant.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import NoReturn

from lowerbench.cli import check, compare, reduce, run, schema, show, targets
from lowerbench.cli.status import BAD_INPUT, FAILED, INTERRUPTED, OK, complain
from lowerbench.errors import BadInputError

_COMMANDS = {
    module.__name__.rpartition(".")[2]: module
    for module in (run, check, reduce, show, compare, targets, schema)
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(BAD_INPUT, f"lowerbench: error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lowerbench",
        description="Learn whether a model will work on each ExecuTorch target, and why not.",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    layout = argparse.RawDescriptionHelpFormatter
    for name, command in _COMMANDS.items():
        subparser = commands.add_parser(name, help=command.HELP, formatter_class=layout)
        if hasattr(command, "add_arguments"):
            command.add_arguments(subparser)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = build_parser()
    options, rest = parser.parse_known_args(arguments, argparse.Namespace(arguments=arguments))
    # argparse takes only the first run of positional arguments.
    if hasattr(options, "models") and not any(word.startswith("-") for word in rest):
        options.models += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if options.command is None:
        if not options.version:
            parser.error(f"give a command: {', '.join(_COMMANDS)}")
        print(f"lowerbench {metadata.version('lowerbench')}")
        return OK
    if not hasattr(os, "fork"):
        parser.error("lowerbench needs Linux or macOS; on Windows, use WSL")
    try:
        return int(_COMMANDS[options.command].execute(options))
    except BadInputError as error:
        complain(f"error: {error}")
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
