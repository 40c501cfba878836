"""The kinds of value that options take, read as people write them."""

import argparse
import math
import re
from collections.abc import Callable


def number(text: str) -> float:
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number")


def not_negative(text: str) -> float:
    if (value := number(text)) < 0:
        raise argparse.ArgumentTypeError(f"{text} is negative")
    return value


def positive(text: str) -> float:
    if (value := number(text)) <= 0:
        raise argparse.ArgumentTypeError(f"{text} is not above 0")
    return value


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def share(text: str) -> float:
    value = not_negative(text.removesuffix("%"))
    if value > 100:
        raise argparse.ArgumentTypeError(f"{text} is above 100%")
    return value / 100 if text.endswith("%") or value > 1 else value


def shape(text: str) -> tuple[int, ...]:
    sizes = re.split(r"\s*[xX\N{MULTIPLICATION SIGN},]\s*|\s+", text.strip("()[], "))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape such as 1x3x224x224")
    return tuple(map(int, sizes))


def channels(parse_one: Callable[[str], float]) -> Callable[[str], tuple[float, ...]]:
    def parse(text: str) -> tuple[float, ...]:
        values = tuple(map(parse_one, text.strip("()[] ").split(",")))
        if len(values) not in (1, 3):
            raise argparse.ArgumentTypeError(f"{text!r} must have one value or three")
        return values

    return parse
