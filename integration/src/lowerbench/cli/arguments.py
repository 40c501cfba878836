"""The options that several commands share. Each is named for its field in `Settings`."""

from argparse import ArgumentParser
from pathlib import Path

from lowerbench import settings
from lowerbench.cli.option_types import (
    channels,
    count,
    not_negative,
    number,
    positive,
    shape,
    share,
)
from lowerbench.settings import Settings


def add_output(command: ArgumentParser, default: str, contents: str) -> None:
    text = f"where {contents} go (default: {default})"
    command.add_argument("-o", "--output", type=Path, default=default, metavar="DIR", help=text)


def add_model_options(command: ArgumentParser) -> None:
    """What the model is fed, and how its outputs are judged."""
    add = command.add_argument_group("inputs").add_argument
    add("--channels-last", action="store_true", help="convert the model and its inputs")
    text = "as in 1x3x224x224; once for each tensor input, in order"
    add("--input-shape", dest="input_shapes", action="append", type=shape, metavar="S", help=text)
    add("--images", type=Path, metavar="DIR", help="calibrate and compare on these images")
    add("--mean", type=channels(number), metavar="R,G,B", help="subtracted from pixels in 0..1")
    add("--std", type=channels(positive), metavar="R,G,B", help="which are then divided by this")
    add("--bgr", action="store_true", help="give the model images in blue, green, red order")
    add("--no-pretrained", dest="pretrained", action="store_false", help="seed the weights")

    add = command.add_argument_group(
        "comparison", "Any tolerance replaces the defaults, which scale with each output's range."
    ).add_argument
    add("--atol", type=not_negative, metavar="X", help="absolute tolerance, as in torch.allclose")
    add("--rtol", type=not_negative, metavar="X", help="relative tolerance, as in torch.allclose")
    add("--min-sqnr", type=number, metavar="DB", help="the least signal-to-noise ratio")
    text = f"inputs compared (default: {Settings.samples}, at most {settings.MOST_SAMPLES})"
    add("--samples", type=count, metavar="N", help=text)


def add_target_options(command: ArgumentParser) -> None:
    add = command.add_argument_group(
        "targets", "Choose an Ethos-U's size in the target's name, as in ethos-u55-256."
    ).add_argument
    add("--int8-io", action="store_true", help="on integer targets, take and give int8")
    cpus = f"{', '.join(settings.ARM_CPUS)} (default: {Settings.arm_cpu}; the last has i8mm)"
    add("--arm-cpu", metavar="NAME", help=f"what xnnpack-arm64 emulates: {cpus}")
    add("--system-config", metavar="NAME", help="Vela's system configuration")
    add("--memory-mode", metavar="NAME", help="Vela's memory mode")
    add("--vela-config", type=Path, metavar="INI", help="the file that defines those two")
    text = f"(default: {Settings.coreml_precision})"
    add("--coreml-precision", type=str.lower, choices=settings.COREML_PRECISIONS, help=text)
    text = f"Core ML's minimum deployment target (default: {Settings.ios})"
    add("--ios", type=int, choices=settings.IOS_VERSIONS, help=text)


def add_execution_options(command: ArgumentParser) -> None:
    add = command.add_argument_group("execution").add_argument
    text = f"for each export and each program (default: {Settings.timeout:g})"
    add("--timeout", type=positive, metavar="SECONDS", help=text)
    add("--threads", type=count, metavar="N", help=f"when timing (at most {settings.MOST_THREADS})")
    add("--no-latency", dest="latency", action="store_false", help="time nothing")


def add_verdict_options(command: ArgumentParser) -> None:
    command.add_argument("-v", "--verbose", action="store_true", help="print every detail")
    add = command.add_argument_group(
        "thresholds", "They apply to the fixed variant, and a miss is exit status 1."
    ).add_argument
    add("--min-coverage", type=share, metavar="SHARE", help="of operators: 90%%, 90 or 0.9")
    add("--max-delegates", type=count, metavar="N", help="the most delegate calls")
    add(
        "--min-eager-sqnr",
        type=number,
        metavar="DB",
        help="of each output, against the float model",
    )
    add("--max-sram", metavar="SIZE", help="in all, as in 2MiB or 512KiB")
    add("--max-flash", metavar="SIZE", help="for the .pte")
