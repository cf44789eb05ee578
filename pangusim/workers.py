"""Worker processes that run tasks, survive the loss of a worker, and never outlive their parent."""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import contextmanager
from multiprocessing import resource_tracker
from typing import Any, TypeVar

from pangusim.errors import InputError, Problem

MAX_ATTEMPTS = 3
"""How many times in a row the workers may be lost, with no task finishing in between."""
FEWER_JOBS = "use fewer `jobs`"
_ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")}

K = TypeVar("K")
T = TypeVar("T")


class Pool:
    """Workers that serve many tasks, so that their caches stay warm.

    `start` makes an executor, and is called again after a worker is lost. `lost` are the exceptions that signal a loss.
    `remedy` is the advice to give if workers keep dying.
    """

    def __init__(
        self,
        start: Callable[[], Executor],
        size: int,
        lost: tuple[type[BaseException], ...] = (BrokenExecutor,),
        remedy: str = FEWER_JOBS,
    ) -> None:
        self.size = size
        self._start, self._lost, self._remedy = start, lost, remedy
        self._executor = start()

    def run(self, tasks: Iterable[tuple[K, Callable[[], T]]]) -> Iterator[tuple[K, T]]:
        """Yield each task's key and result as it finishes. Tasks that were lost with a worker run again."""
        running: dict[Future[T], tuple[K, Callable[[], T]]] = {}
        lost: list[tuple[K, Callable[[], T]]] = []
        attempts = 0

        def collect(timeout_s: float | None) -> Iterator[tuple[K, T]]:
            nonlocal attempts
            for future in wait(running, timeout_s, FIRST_COMPLETED).done:
                key, task = running.pop(future)
                try:
                    result = future.result()
                except self._lost:
                    lost.append((key, task))
                else:
                    attempts = 0
                    yield key, result

        while True:
            for key, task in tasks:
                try:
                    running[self._executor.submit(task)] = key, task
                except self._lost:
                    lost.append((key, task))
                yield from collect(0)
            while running:
                yield from collect(None)
            if not lost:
                return
            if (attempts := attempts + 1) >= MAX_ATTEMPTS:
                raise InputError(Problem("workers keep dying, perhaps for lack of memory", self._remedy))
            tasks, lost = lost, []
            self._executor = self._start()


def _serve(parent: int) -> None:
    """In a worker: leave Ctrl-C to the parent, and exit if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _without_ctrl_c() -> Iterator[None]:
    """Processes started here inherit the mask, so Ctrl-C cannot break into their imports."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # or it starts with the first worker, and clears the mask
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def local_pool(jobs: int, remedy: str = FEWER_JOBS) -> Iterator[Pool]:
    """Start `jobs` worker processes on this machine, and stop them on leaving the context."""
    from loky import ProcessPoolExecutor

    executors: list[Any] = []
    not_ours = set(multiprocessing.active_children())

    # loky replaces a worker that grows by this many bytes. Its default is less than the caches that a worker fills.
    env = _ONE_THREAD | {"LOKY_MAX_MEMORY_LEAK_SIZE": "7e8"}

    def start() -> Any:
        executors.append(ProcessPoolExecutor(jobs, initializer=_serve, initargs=(os.getpid(),), env=env))
        with _without_ctrl_c():
            executors[-1].submit(int)  # the first task starts every worker
        return executors[-1]

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A worker (stopped|was restarted)")
            yield Pool(start, jobs, remedy=remedy)
    finally:
        # Not shutdown(kill_workers=True), which raises in loky's own thread while tasks are queued.
        for worker in set(multiprocessing.active_children()) - not_ours:
            worker.terminate()
        for executor in executors:
            executor.shutdown()
