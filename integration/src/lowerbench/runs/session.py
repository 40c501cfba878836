"""The caller's side of any command that needs the toolchains: start the work, and show progress.

It imports no torch, so it answers Ctrl-C at once and outlives whatever the toolchains do.
"""

import contextlib
import os
import pkgutil
import signal
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from lowerbench.errors import BadInputError, is_disk_full, printable
from lowerbench.runs.events import Progress, Rejected
from lowerbench.runs.workers import INTERRUPTS, Ended, Task, supervise

_DISK_FULL = "the disk is full"
_LONGEST_SILENCE_SECONDS = 10


def print_progress(text: str) -> None:
    # Progress that cannot be shown is no reason to lose the run.
    with contextlib.suppress(OSError):
        print(printable(text), file=sys.stderr, flush=True)


@dataclass
class Session:
    """Runs work in a worker, and keeps why it `stopped` early and the bad inputs that it met."""

    report_progress: Callable[[str], None] = print_progress
    #: A fork is unsafe in a process that may have threads.
    may_fork: bool = True
    interrupted: bool = False
    stopped: str = ""
    rejections: list[str] = field(default_factory=list)
    #: What each task is doing, and when it began.
    _busy: dict[str, tuple[str, float]] = field(default_factory=dict)
    _spoke: float = 0.0

    def run(
        self,
        work: str,
        arguments: tuple[Any, ...],
        log: Path,
        take: Callable[[Any], None],
        timeout: float | None = None,
    ) -> None:
        """`work` is `module:generator`, and also gets a scratch folder. `take` gets its events."""
        try:
            with tempfile.TemporaryDirectory("", "lowerbench-", ignore_cleanup_errors=True) as temp:
                start = partial(_work, work, arguments, Path(temp))
                task = Task(None, start, log, leads_group=True, is_forked=self.may_fork)
                self._note(Progress("importing the toolchains"))
                events = supervise([task], timeout=timeout, meanwhile=self._break_silence)
                with contextlib.closing(events):
                    for _, event in events:
                        match event:
                            case Progress():
                                self._note(event)
                            case Rejected():
                                self.rejections.append(event.message)
                            case Ended(cause=cause) if cause:
                                self.stopped = (
                                    _DISK_FULL if event.disk_full else f"{cause}; see {log}"
                                )
                            case _:
                                take(event)
        except KeyboardInterrupt:
            self.interrupted, self.stopped = True, "interrupted"
        except OSError as error:
            self.stopped = _DISK_FULL if is_disk_full(error) else str(error)

    def say(self, text: str) -> None:
        self.report_progress(text)
        self._spoke = time.monotonic()

    def _note(self, progress: Progress) -> None:
        self._busy.pop("", None)
        _, began = self._busy.pop(progress.task, ("", time.monotonic()))
        if progress.text:
            self._busy[progress.task] = progress.text, began
        if not progress.task:
            self.say(progress.text)

    def _break_silence(self) -> None:
        if (now := time.monotonic()) - self._spoke > _LONGEST_SILENCE_SECONDS:
            for text, began in self._busy.values():
                self.say(f"  {text}, {now - began:.0f} s so far")


def _work(work: str, arguments: tuple[Any, ...], scratch: Path) -> Iterator[Any]:
    # A thread pool does not survive a fork, and --jobs is the way to use more cores.
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    # VGF's compiler is a program in this environment, which need not be activated.
    os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    tempfile.tempdir = str(scratch)
    import torch

    torch.set_num_threads(1)
    # torch rebuilds its pool at the first use after a fork, and aborts if threads race to do so.
    os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
    try:
        yield from pkgutil.resolve_name(work)(*arguments, scratch)
    except BadInputError as error:
        yield Rejected(str(error))


@contextlib.contextmanager
def stopping_once() -> Iterator[None]:
    """The first signal raises KeyboardInterrupt. Later ones must not cut the cleaning short."""

    def stop(*_: object) -> None:
        for interrupt in INTERRUPTS:
            signal.signal(interrupt, signal.SIG_IGN)
        raise KeyboardInterrupt

    before = {interrupt: signal.getsignal(interrupt) for interrupt in INTERRUPTS}
    for interrupt, handler in before.items():
        # nohup asks for a hang-up to be ignored.
        if interrupt != signal.SIGHUP or handler != signal.SIG_IGN:
            signal.signal(interrupt, stop)
    try:
        yield
    finally:
        for interrupt, handler in before.items():
            signal.signal(interrupt, handler)
