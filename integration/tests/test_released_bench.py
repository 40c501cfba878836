"""What the releases promised: their names, their commands and flags, and their reports."""

import json
import re

import msgspec
import pytest
from bench_command import SAMPLE, lowerbench

import lowerbench as package
from lowerbench.cli import build_parser
from lowerbench.report import storage

THRESHOLDS = "-v --verbose --min-coverage=90 --max-delegates=1"
# Each command's positional arguments, and every flag with a value that it takes.
COMMANDS = {
    "run": (
        "a.py b.pt2",
        f"{THRESHOLDS} -t=xnnpack --target=all -o=out --output=out --channels-last "
        "--input-shape=1x3x8x8 --images=photos --mean=0,0,0 --std=1 --no-pretrained --atol=0.1 "
        "--rtol=0.1 --min-sqnr=30 --samples=5 --system-config=a --memory-mode=b "
        "--vela-config=c.ini --coreml-precision=fp16 --coreml-precision=fp32 --ios=15 --ios=16 "
        "--ios=17 --ios=18 -j=2 --jobs=2 --timeout=9 --threads=2 --no-latency",
    ),
    "show": (
        "a b",
        f"{THRESHOLDS} -o=out --output=out --format=terminal --format=markdown --format=html "
        "--format=matrix",
    ),
    "compare": ("old new", ""),
    "targets": ("", ""),
    "schema": ("", ""),
}
TARGETS = (
    "portable xnnpack xnnpack-int8 coreml tosa-fp tosa-int ethos-u55 ethos-u65 ethos-u85 vgf "
    "vgf-int8"
)


def test_the_package_exported_no_name_and_exports_only_what_it_has():
    assert all(hasattr(package, name) for name in package.__all__)
    assert lowerbench("--version").out.startswith("lowerbench ")


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_its_flags_and_lists_them(command):
    positional, flags = (words.split() for words in COMMANDS[command])
    listed = re.findall(r"-[\w-]+", lowerbench(command, "--help").out)
    build_parser().parse_args([command, *positional, *flags])
    assert {flag.partition("=")[0] for flag in flags} <= set(listed)


def test_every_target_is_listed():
    assert set(TARGETS.split()) <= set(lowerbench("targets").out.split())


def holds(new, old):
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("path", sorted(SAMPLE.parent.glob("*.json")), ids=lambda path: path.stem)
def test_a_stored_report_opens_whole(path):
    assert holds(msgspec.to_builtins(storage.load(path)), json.loads(path.read_text()))
