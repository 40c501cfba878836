"""The script that runs Vela: it reads pickled requests, and answers each with a pickled estimate.

Vela crashes on some valid graphs, so it must not run in the process that lowers the model. This
file imports nothing but Vela's core, and starts in a few hundredths of a second.
"""

import os
import pickle
import sys

from ethosu import regor


def estimate(
    tosa: bytes, accelerator: str, system: str, options: str, has_weights_on_chip: bool
) -> tuple[int, int, int, int] | None:
    """The cycles, SRAM, scratch and flash that Vela would report, or None if it refuses."""
    try:
        model = regor.compile(accelerator, tosa, "TOSA", system, options=options)
    except Exception:  # Any exception of C++ can arrive here.
        return None
    report = model.perf_report
    peaks = {name.lower(): memory.peakUsage for name, memory in report.memories.items()}
    sram = peaks.get("sram", 0)
    if has_weights_on_chip and "onchipflash" not in peaks:
        sram -= report.readOnlyPeakUsage  # Weights that share the SRAM are reported apart.
    flash = len(model.command_stream) + len(model.read_only.data)
    return report.totalCycles, sram, model.scratch.size, flash


def main() -> None:
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # A crash is an answer, not a file.
    with os.fdopen(os.dup(1), "wb") as answers:
        os.dup2(2, 1)  # Vela prints from C++.
        answer: object = "ready"
        while True:
            pickle.dump(answer, answers)
            answers.flush()
            answer = estimate(*pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    main()
