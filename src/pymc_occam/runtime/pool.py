"""Local worker processes, kept for a short while so that successive jobs find them warm."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

IDLE_SECONDS = 20.0

# A pool in use is taken out, so that stopping it cannot disturb another thread's job.
_resting: dict[int, Any] = {}


@contextmanager
def local_pool(cores: int) -> Iterator[Executor]:
    """Lend `cores` workers. Any error, Ctrl-C included, ends them at once."""
    from joblib.externals.loky import ProcessPoolExecutor

    pool = _resting.pop(cores, None) or ProcessPoolExecutor(
        cores, timeout=IDLE_SECONDS, initializer=_follow_parent, initargs=(os.getpid(),)
    )
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    if _resting.setdefault(cores, pool) is not pool:
        pool.shutdown()


def _follow_parent(parent: int) -> None:
    """Leave Ctrl-C to the parent, and do not outlive it."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if os.name == "posix":  # Only there does an orphan get a new parent.
        threading.Thread(target=watch, daemon=True).start()
