"""Run generators in forked processes, so that an abort or a hang is only a result.

A fork starts with its parent's imports and exported program, and its memory is returned whole when
it ends. Workers may supervise workers of their own.
"""

import contextlib
import ctypes
import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Generic, NoReturn, TypeVar

import psutil

from lowerbench.errors import NativeError, is_disk_full, root_cause

Key = TypeVar("Key")
Message = TypeVar("Message")

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_POLL_SECONDS = 0.5
_PR_SET_PDEATHSIG = 1


class Clock(Enum):
    """A worker yields `STOP` when it goes on to supervise others, which have their own timeouts."""

    STOP = auto()


@dataclass(frozen=True)
class Task(Generic[Key, Message]):
    """A generator to run in a worker, whose output goes to `log`."""

    key: Key
    work: Callable[[], Iterable[Message | Clock]]
    log: Path
    #: Set for the outermost task, so that one signal reaches all the workers below it.
    leads_group: bool = False
    #: A fork is unsafe in a process with threads. Without one, the task gets a new interpreter.
    is_forked: bool = True


@dataclass(frozen=True)
class Ended:
    """A worker's last message. `cause` is empty if its work ran to the end.

    `native` is set if native code gave up, and so may have printed why. It says how, in brief.
    """

    cause: str = ""
    native: str | None = None
    disk_full: bool = False


def supervise(
    tasks: Iterable[Task[Key, Message]],
    *,
    jobs: int = 1,
    timeout: float | None = None,
    meanwhile: Callable[[], None] = lambda: None,
) -> Generator[tuple[Key, Message | Ended], None, None]:
    """Run `jobs` tasks at a time, and yield what each yields, then one `Ended` for it.

    `meanwhile` is called about twice a second. Closing this generator kills whatever still runs.
    """
    waiting = iter(tasks)
    running: list[_Worker[Key, Message]] = []
    try:
        while True:
            while len(running) < jobs and (task := next(waiting, None)):
                running.append(_Worker(task, timeout))
            if not running:
                return
            wait([worker.pipe for worker in running], _POLL_SECONDS)
            meanwhile()
            for worker in list(running):
                if (message := worker.poll()) is None:
                    continue
                if isinstance(message, Ended):
                    worker.kill()
                    running.remove(worker)
                yield worker.key, message
    finally:
        for worker in running:
            worker.kill()


class _Worker(Generic[Key, Message]):
    def __init__(self, task: Task[Key, Message], timeout: float | None) -> None:
        self.key = task.key
        self._leads_group = task.leads_group
        self.pipe, sender = Pipe(duplex=False)
        self._timeout = timeout
        self._started = time.monotonic()
        self._exit_code: int | None = None
        sys.stdout.flush()
        sys.stderr.flush()
        self._pid = os.fork() if task.is_forked else _spawn(task, sender)
        if self._pid == 0:
            self.pipe.close()
            _serve(task, sender)
        sender.close()

    def poll(self) -> Message | Ended | None:
        self._reap(os.WNOHANG)
        if self.pipe.poll():
            with contextlib.suppress(EOFError, OSError):
                message: Message | Ended | Clock = self.pipe.recv()
                if not isinstance(message, Clock):
                    return message
                self._timeout = None
                return None
        if self._exit_code is not None:
            how = _describe_exit(self._exit_code)
            return Ended(how, native=how)
        if self._timeout is not None and time.monotonic() - self._started > self._timeout:
            return Ended(f"timed out after {self._timeout:g} s (see --timeout)")
        return None

    def kill(self) -> None:
        family = []
        if self._exit_code is None:
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(self._pid)
                family = [process, *process.children(recursive=True)]
        if self._leads_group:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._pid, signal.SIGKILL)
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._reap(0)
        self.pipe.close()

    def _reap(self, options: int) -> None:
        if self._exit_code is None:
            pid, status = os.waitpid(self._pid, options)
            if pid:
                self._exit_code = os.waitstatus_to_exitcode(status)


def _spawn(task: Task[Key, Message], sender: Connection) -> int:
    """Not multiprocessing's spawn, which would run the caller's main script again."""
    with tempfile.TemporaryFile() as file:
        pickle.dump(task, file)
        file.seek(0)
        # The pipe takes the place of the output, which the worker sends to its log at once.
        return os.posix_spawn(
            sys.executable,
            [sys.executable, "-P", "-c", f"from {__name__} import serve_pickled; serve_pickled()"],
            os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(p).absolute()) for p in sys.path)},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, file.fileno(), 0),
                (os.POSIX_SPAWN_DUP2, sender.fileno(), 1),
            ],
        )


def serve_pickled() -> NoReturn:
    sender = Connection(os.dup(1), readable=False)
    _serve(pickle.load(sys.stdin.buffer), sender)


def _serve(task: Task[Key, Message], sender: Connection) -> NoReturn:
    """The worker's whole life. It never returns into the code that forked it."""
    ended = Ended()
    try:
        if task.leads_group:
            os.setsid()
        _detach(task.log)
        for message in task.work():
            sender.send(message)
    except BaseException as error:
        native = str(error) if isinstance(error, NativeError) else None
        ended = Ended(root_cause(error), native, disk_full=is_disk_full(error))
        traceback.print_exc()
    finally:
        try:
            ctypes.CDLL(None).fflush(None)
            sender.send(ended)
        finally:
            os._exit(0)


def _detach(log: Path) -> None:
    """Leave the terminal: its input and its output, for native code too."""
    for interrupt in INTERRUPTS:
        signal.signal(interrupt, signal.SIG_DFL)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with Path(os.devnull).open() as nothing, log.open("a") as file:
        os.dup2(nothing.fileno(), 0)
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = os.fdopen(
        1, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False
    )
    faulthandler.enable()


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"the worker exited with status {code}"
    if -code == signal.SIGKILL:
        return "the worker was killed (SIGKILL), most likely for running out of memory"
    return f"the worker crashed ({signal.Signals(-code).name})"
