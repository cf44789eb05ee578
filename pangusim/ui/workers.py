"""The processes that compute for the page.

They are processes and not threads, because the cost model's caches have no locks, and because a task that does not
report progress can be stopped only by ending its process.
"""

import gc
import multiprocessing
import os
import queue
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection

from pangusim.errors import Cancelled, Problem
from pangusim.ui.call import Answer, Call
from pangusim.ui.tasks import Task, answer, refusal

POLL_S = 0.1
GRACE_S = 5.0
"""How long a cancelled task has to stop by itself, which keeps its worker's caches, before the worker is ended."""
PATIENCE_S = 0.4
"""How long a request waits for a busy worker before another is started."""
BUSY_S = 5.0
"""How long a request waits if no more workers may be started."""
BACKLOG_S = 60.0
"""How long a request waits for a worker that is starting."""
_CANCEL = None


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _work(connection: Connection, warm_up: tuple[Task, Call]) -> None:
    """In a worker: answer each task that arrives, and send its progress ahead of the answer."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    due_s = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal due_s
        if connection.poll():
            raise Cancelled
        if time.monotonic() >= due_s:
            due_s = time.monotonic() + POLL_S
            connection.send({"progress": [done, total]})

    answer(*warm_up)
    gc.freeze()  # or the collector walks every imported library, which doubles the time of some edits
    with suppress(EOFError, OSError):
        connection.send({})
        while True:
            if (message := connection.recv()) is not _CANCEL:
                task, call = message
                connection.send(answer(task, replace(call, progress=progress)))


class _Worker:
    def __init__(self, warm_up: tuple[Task, Call]) -> None:
        context = multiprocessing.get_context("spawn")
        self.connection, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(theirs, warm_up), daemon=True)
        self.process.start()
        theirs.close()

    def cancel(self) -> bool:
        """Ask the running task to stop, and return whether it did in time."""
        end_s = time.monotonic() + GRACE_S
        with suppress(EOFError, OSError):
            self.connection.send(_CANCEL)
            while self.connection.poll(max(end_s - time.monotonic(), 0)):
                if "progress" not in self.connection.recv():
                    return True
        return False


class Workers:
    """Up to `most` workers, of which one starts at once and the others when they are needed.

    Each runs the task `warm_up` before its first request, to load the libraries.
    """

    def __init__(self, most: int, warm_up: tuple[Task, Call]) -> None:
        self._warm_up = warm_up
        self._vacancies = threading.Semaphore(most)
        self._starting = threading.Lock()
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()  # the latest used has the warmest caches
        self._add()

    def _add(self) -> bool:
        """Start a worker in the background, unless one is starting. Returns False if none is or can be."""
        if not self._starting.acquire(blocking=False):
            return True
        if not self._vacancies.acquire(blocking=False):
            self._starting.release()
            return False
        threading.Thread(target=self._admit, args=(_Worker(self._warm_up),), daemon=True).start()
        return True

    def _admit(self, worker: _Worker) -> None:
        try:
            worker.connection.recv()
            self._idle.put(worker)
        except (EOFError, OSError):
            self._end(worker)
        finally:
            self._starting.release()

    def _end(self, worker: _Worker) -> None:
        worker.process.kill()
        worker.process.join()
        self._vacancies.release()

    def _take(self, is_cancelled: Callable[[], bool], end_s: float) -> _Worker | None:
        start_s = time.monotonic()
        while not is_cancelled() and time.monotonic() < end_s:
            with suppress(queue.Empty):
                return self._idle.get(timeout=POLL_S)
            waited_s = time.monotonic() - start_s
            if waited_s > PATIENCE_S and not self._add() and waited_s > BUSY_S:
                break
        return None

    def run(self, task: Task, call: Call, is_cancelled: Callable[[], bool]) -> Iterator[Answer]:
        """Yield the task's progress, and last its answer. It stops once `is_cancelled`, or at the task's limit."""
        if (worker := self._take(is_cancelled, time.monotonic() + BACKLOG_S)) is None:
            yield refusal(Problem("every worker is busy", "cancel a search in another tab, or wait for it to end"))
            return
        end_s, reply = time.monotonic() + task.limit_s, None
        try:
            worker.connection.send((task, call))
            while reply is None and not is_cancelled() and time.monotonic() < end_s:
                if worker.connection.poll(POLL_S):
                    if "progress" in (message := worker.connection.recv()):
                        yield message
                    else:
                        reply = message
            failure = Problem(f"this takes over the limit of {task.limit_s:g} s", "use the command line for it")
        except (EOFError, OSError):
            failure = Problem("the worker stopped, perhaps for lack of memory", "try a smaller scenario")
        finally:
            if reply is not None or worker.cancel():
                self._idle.put(worker)
            else:
                self._end(worker)
        yield refusal(failure) if reply is None else reply
