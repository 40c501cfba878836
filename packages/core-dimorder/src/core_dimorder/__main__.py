"""Run a Python program with the switch on, so that stock ExecuTorch lowers as lowerkit does."""

import argparse
import atexit
import runpy
import sys
from contextlib import ExitStack
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path

from core_dimorder import enabled


def main() -> None:
    parser = argparse.ArgumentParser("python -m core_dimorder", description=__doc__)
    parser.usage = "%(prog)s (SCRIPT | -m MODULE) [ARGUMENT ...]"
    parser.add_argument("-m", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", metavar="SCRIPT", help="a file, or a package's command: yolo")
    end = 3 if sys.argv[1:2] == ["-m"] else 2  # What follows is the program's, even --help.
    options = parser.parse_args(sys.argv[1:end])
    name = options.program
    sys.argv = sys.argv[end - 1 :]
    path, commands = Path(name).absolute(), entry_points(group="console_scripts")
    try:
        if not (find_spec(name) if options.m else path.exists() or name in commands.names):
            parser.error(f"there is no {'module' if options.m else 'file or command'} {name!r}")
    except (ImportError, ValueError) as error:
        parser.error(f"cannot find the module {name!r}: {error}")

    # The switch stays on for the program's threads and exit handlers, and has the last word.
    atexit.register((switch := ExitStack()).close)
    atexit.register(sys.stdout.flush)
    switch.enter_context(enabled())
    if options.m:
        runpy.run_module(name, run_name="__main__", alter_sys=True)
    elif name in commands.names and not path.is_file():
        if not sys.flags.safe_path:
            del sys.path[0]  # A command does not import from the current folder.
        sys.exit(commands[name].load()())
    else:
        if not sys.flags.safe_path:
            sys.path[0] = str(path.resolve().parent)
        runpy.run_path(str(path), run_name="__main__")


if __name__ == "__main__":
    main()
