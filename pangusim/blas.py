"""A limit on the threads of NumPy's matrix products."""

from contextlib import AbstractContextManager
from functools import cache

from threadpoolctl import ThreadpoolController

_thread_pools = cache(ThreadpoolController)


def one_blas_thread() -> AbstractContextManager[object]:
    """Keep BLAS to one thread inside a `with` block.

    The cost model's matrices are small, so more threads only spin. They double or triple the CPU time.
    """
    limit: AbstractContextManager[object] = _thread_pools().limit(limits=1, user_api="blas")
    return limit
