"""How a command ends."""

import sys

from lowerbench.errors import printable

OK, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def complain(message: str) -> None:
    print(f"lowerbench: {printable(message)}", file=sys.stderr)
