"""The `lowerbench` command."""

import os
import sys
from collections.abc import Sequence

from lowerbench.options import build_parser

INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    parser = build_parser()
    options, rest = parser.parse_known_args(arguments)
    # argparse takes only the first run of positional arguments.
    if options.command == "run" and not any(word.startswith("-") for word in rest):
        options.models += rest
    elif rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if options.command is None and not options.version:
        parser.error("give a command: run, show, compare, targets or schema")
    if not hasattr(os, "fork"):
        parser.error("lowerbench needs Linux or macOS; on Windows, use WSL")

    # Imported only now, so that help and usage errors cost nothing.
    from lowerbench import commands

    try:
        return commands.dispatch(options, arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has left. Python would complain again when it flushes.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
