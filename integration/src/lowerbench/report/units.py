"""Numbers as text: shares, counts, times and sizes."""

import math

NONE = "-"


def percent(share: float | None) -> str:
    """Rounded down, so that 100% means all."""
    return NONE if share is None else f"{math.floor(100 * share + 1e-9)}%"


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def milliseconds(value: float) -> str:
    if value < 0.1:
        return f"{1e3 * value:.1f} us"
    return f"{value:.3g} ms" if value < 999 else f"{value:.0f} ms"


def size(count: int | None) -> str:
    if count is None:
        return NONE
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count} B"


def binary_size(count: int) -> str:
    """In the units that devices and `--max-sram` use."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:.2f}".rstrip("0").rstrip(".") + f" {unit}"
    return f"{count} B"
