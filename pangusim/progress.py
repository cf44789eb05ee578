"""The one callback through which a long call reports progress and is cancelled."""

from collections.abc import Callable

Progress = Callable[[int, int], None]
"""Called as `progress(done, total)`, in the caller's process. `total` is an estimate and may change between calls.

To cancel, raise `pangusim.Cancelled` from it. The exception passes through to the caller, and workers are stopped.
"""


def no_progress(done: int, total: int) -> None:
    """The default `Progress`, which does nothing."""
