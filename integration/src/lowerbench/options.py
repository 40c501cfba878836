"""The command line's grammar. It imports only the standard library, so `--help` is instant."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from lowerbench.settings import Settings

_MODELS = """\
MODEL is one of:
  (none)             the showcase: one whole model for each family of faults
  FILE.py            defines ModelUnderTest, ModelInputs and optionally ModelKwargs
  FILE.py:NAME       a function that returns (module, inputs[, dynamic_shapes]), or a dict of them
  FILE.py:NAME[KEY]  the members of that dict that match KEY, which may have wildcards
  FILE.pt2           a saved ExportedProgram, with its example inputs
  torchvision:NAME, timm:NAME, zoo, zoo:NAME

Loading a .py or .pt2 file runs code, so give only files that you trust.
Exit status: 0 if every fixed variant is ok, 1 if one is not or misses a threshold, 2 for bad input.
"""


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"lowerbench: error: {message}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="lowerbench",
        description="Learn whether a model will work on each ExecuTorch target, and why not.",
    )
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    _add_run(
        commands.add_parser(
            "run",
            help="lower models with stock ExecuTorch and with the fixes, and check both",
            epilog=_MODELS,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
    )

    show = commands.add_parser("show", help="render one or several saved reports together")
    show.add_argument("reports", nargs="+", type=Path, metavar="REPORT", help="file or folder")
    show.add_argument(
        "--format",
        type=str.lower,
        choices=("terminal", "markdown", "html", "matrix"),
        help="matrix is a compact Markdown table (default: by -o's suffix, else terminal)",
    )
    show.add_argument("-o", "--output", type=Path, metavar="FILE", help="write to a file")
    _add_verdict_options(show)

    compare = commands.add_parser("compare", help="exit with 1 if NEW is worse than OLD")
    compare.add_argument("old", type=Path, metavar="OLD", help="a report, or its folder")
    compare.add_argument("new", type=Path, metavar="NEW", help="a report, or its folder")

    commands.add_parser("targets", help="list the targets, and how to install missing ones")
    commands.add_parser("schema", help="print the JSON Schema of report.json")
    return parser


def _add_run(run: argparse.ArgumentParser) -> None:
    default = Settings()
    run.add_argument("models", nargs="*", metavar="MODEL", help="see below")
    run.add_argument(
        "-t",
        "--target",
        action="append",
        default=[],
        metavar="T",
        help="repeatable, or `all` (default: xnnpack, coreml and ethos-u55, if installed)",
    )
    run.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("lowerbench-out"),
        metavar="DIR",
        help="where the programs, logs and reports go (default: %(default)s)",
    )
    _add_verdict_options(run)

    add = run.add_argument_group("inputs").add_argument
    add("--channels-last", action="store_true", help="convert the model and its inputs")
    add(
        "--input-shape",
        action="append",
        default=[],
        type=_shape,
        metavar="1x3x224x224",
        help="once for each tensor input, in order",
    )
    add("--images", type=Path, metavar="DIR", help="calibrate and compare on these images")
    add("--mean", type=_channels(_number), metavar="R,G,B", help="subtracted from pixels in 0..1")
    add("--std", type=_channels(_positive), metavar="R,G,B", help="which are then divided by this")
    add("--no-pretrained", action="store_true", help="use seeded weights, and download nothing")

    add = run.add_argument_group(
        "comparison", "Any tolerance replaces the defaults, which scale with each output's range."
    ).add_argument
    add("--atol", type=_not_negative, metavar="X", help="absolute tolerance, as in torch.allclose")
    add("--rtol", type=_not_negative, metavar="X", help="relative tolerance, as in torch.allclose")
    add("--min-sqnr", type=_number, metavar="DB", help="the least signal-to-noise ratio")
    add("--samples", type=_count(1), default=default.samples, metavar="N", help="inputs compared")

    add = run.add_argument_group(
        "targets", "Choose an Ethos-U's size in the target's name, as in ethos-u55-256."
    ).add_argument
    add("--system-config", metavar="NAME", help="Vela's system configuration")
    add("--memory-mode", metavar="NAME", help="Vela's memory mode")
    add("--vela-config", type=Path, metavar="INI", help="the file that defines those two")
    add(
        "--coreml-precision",
        type=str.lower,
        choices=("fp16", "fp32"),
        default=default.coreml_precision,
        help="(default: %(default)s)",
    )
    add(
        "--ios",
        type=int,
        choices=(15, 16, 17, 18),
        default=default.ios,
        help="Core ML's minimum deployment target (default: %(default)s)",
    )

    add = run.add_argument_group("execution").add_argument
    add("-j", "--jobs", type=_count(1), default=default.jobs, metavar="N", help="lowerings at once")
    add(
        "--timeout",
        type=_positive,
        default=default.timeout,
        metavar="SECONDS",
        help="for each export and each lowering (default: %(default)g)",
    )
    add("--threads", type=_count(1), default=default.threads, metavar="N", help="when timing")
    add("--no-latency", action="store_true", help="time nothing")


def _add_verdict_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("-v", "--verbose", action="store_true", help="shorten no list of details")
    add = command.add_argument_group(
        "thresholds", "They apply to the fixed variant, on every target that has a delegate."
    ).add_argument
    add("--min-coverage", type=_share, metavar="SHARE", help="of operators: 90%%, 90 or 0.9")
    add("--max-delegates", type=_count(0), metavar="N", help="the most delegate calls")


def _number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number")


def _not_negative(text: str) -> float:
    if (value := _number(text)) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative")
    return value


def _positive(text: str) -> float:
    if (value := _number(text)) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return value


def _count(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} up")
        return int(text)

    return parse


def _share(text: str) -> float:
    value = _not_negative(text.removesuffix("%"))
    if value > 100:
        raise argparse.ArgumentTypeError(f"{text} is above 100%")
    return value / 100 if text.endswith("%") or value > 1 else value


def _shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*|\s+", text.strip("()[], "))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x3x224x224")
    return tuple(map(int, sizes))


def _channels(parse_one: Callable[[str], float]) -> Callable[[str], tuple[float, ...]]:
    def parse(text: str) -> tuple[float, ...]:
        values = tuple(map(parse_one, text.strip("()[] ").split(",")))
        if len(values) not in (1, 3):
            raise argparse.ArgumentTypeError(f"{text!r} must have one value or three")
        return values

    return parse
