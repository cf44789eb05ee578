"""Where plan searches run: this process, loky's workers or a Dask cluster, each behind an Executor."""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Executor, Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from pangusim.errors import InputError, Problem
from pangusim.workers import FEWER_JOBS, Pool, local_pool

CONNECT_TIMEOUT_S = 10
WORKER_TIMEOUT_S = 60
_RESUME = "finished trials are saved, so run the same command to resume"
_IF_WORKERS_DIE = f"{FEWER_JOBS}; {_RESUME}"

T = TypeVar("T")


class _Inline(Executor):
    def submit(self, task: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()
        future.set_result(task(*arguments, **options))
        return future


def _disconnected() -> InputError:
    return InputError(Problem("the connection to the cluster was lost", _RESUME, "scheduler"))


def _run_pickled(task: bytes) -> Any:
    return pickle.loads(task)()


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
        # As bytes, the task is not copied, hashed and loaded again on its way through the client and the scheduler.
        pickled = pickle.dumps(partial(task, *arguments, **options))
        self._client.submit(_run_pickled, pickled, pure=False).add_done_callback(finish)
        return future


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
        yield Pool(partial(_OnDask, client), sum(client.nthreads().values()), (KilledWorker,), _IF_WORKERS_DIE)


@contextmanager
def open_pool(jobs: int | None, scheduler: str | None) -> Iterator[Pool]:
    """Start `jobs` local workers (one for each core if None), or connect to the workers of the Dask `scheduler`."""
    from loky import cpu_count

    jobs = jobs or cpu_count()
    if scheduler is None and jobs == 1:
        yield Pool(_Inline, 1)
    else:
        with local_pool(jobs, _IF_WORKERS_DIE) if scheduler is None else _dask(scheduler) as pool:
            yield pool
