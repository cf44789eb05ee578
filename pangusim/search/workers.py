"""Where plan searches run: this process, loky's workers or a Dask cluster, each behind an Executor."""

import multiprocessing
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, CancelledError, Executor, Future, wait
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from typing import Any, TypeVar

from pangusim.errors import InputError, Problem

MAX_ATTEMPTS = 3
"""How many times in a row the workers may be lost, with no task finishing in between."""
CONNECT_TIMEOUT_S = 10
WORKER_TIMEOUT_S = 60
_ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")}
_RESUME = "finished trials are saved, so run the same command to resume"

K = TypeVar("K")
T = TypeVar("T")


class _Inline(Executor):
    def submit(self, task: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(task(*arguments, **options))
        return future


def _disconnected() -> InputError:
    return InputError(Problem("the connection to the cluster was lost", _RESUME, "scheduler"))


class _OnDask(Executor):
    """An executor on a Dask client. Dask's own can leave a future waiting for ever when the scheduler stops."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def submit(self, task: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()

        def finish(remote: Any) -> None:
            try:
                future.set_result(remote.result())
            except (CancelledError, OSError):
                future.set_exception(_disconnected())
            except Exception as error:
                future.set_exception(error if self._client.status == "running" else _disconnected())

        if self._client.status != "running":
            raise _disconnected()
        self._client.submit(task, *arguments, pure=False, **options).add_done_callback(finish)
        return future


class Pool:
    """Workers that serve a whole search, so that their caches stay warm.

    `start` makes an executor, and is called again after a worker is lost. `lost` are the exceptions that signal a loss.
    """

    def __init__(
        self,
        start: Callable[[], Executor],
        size: int,
        lost: tuple[type[BaseException], ...] = (BrokenExecutor,),
    ) -> None:
        self.size = size
        self._start, self._lost = start, lost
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
                remedy = f"use fewer `jobs`; {_RESUME}"
                raise InputError(Problem("workers keep dying, perhaps for lack of memory", remedy))
            tasks, lost = lost, []
            self._executor = self._start()


def _serve(parent: int) -> None:
    """In a worker: leave Ctrl-C to the search, and exit if the search is killed."""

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
def _local(jobs: int) -> Iterator[Pool]:
    from loky import ProcessPoolExecutor

    executors: list[Any] = []
    not_ours = set(multiprocessing.active_children())

    def start() -> Any:
        executors.append(ProcessPoolExecutor(jobs, initializer=_serve, initargs=(os.getpid(),), env=_ONE_THREAD))
        with _without_ctrl_c():
            executors[-1].submit(int)  # the first task starts every worker
        return executors[-1]

    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "A worker stopped")  # loky replaces one that has grown
            yield Pool(start, jobs)
    finally:
        # Not shutdown(kill_workers=True), which raises in loky's own thread while tasks are queued.
        for worker in set(multiprocessing.active_children()) - not_ours:
            worker.terminate()
        for executor in executors:
            executor.shutdown()


@contextmanager
def _dask(address: str) -> Iterator[Pool]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise InputError(Problem("needs Dask", "install it with: pip install 'pangusim[dask]'", "scheduler")) from None
    try:
        client = Client(address, timeout=CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        remedy = "give the address of a running scheduler, such as tcp://HOST:8786"
        raise InputError(Problem(f"cannot connect to {address} ({error})", remedy, "scheduler")) from None

    with client:
        try:
            client.wait_for_workers(1, timeout=WORKER_TIMEOUT_S)
        except TimeoutError:
            remedy = f"start some with: dask worker {address}"
            raise InputError(Problem(f"{address} has no workers", remedy, "scheduler")) from None
        yield Pool(partial(_OnDask, client), sum(client.nthreads().values()), (KilledWorker,))


@contextmanager
def open_pool(jobs: int | None, scheduler: str | None) -> Iterator[Pool]:
    """Start `jobs` local workers (one for each core if None), or connect to the workers of the Dask `scheduler`."""
    from loky import cpu_count

    jobs = jobs or cpu_count()
    if scheduler is None and jobs == 1:
        yield Pool(_Inline, 1)
    else:
        with _local(jobs) if scheduler is None else _dask(scheduler) as pool:
            yield pool
