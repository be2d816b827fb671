"""One BLAS thread for every task, because the last bits of a product depend on the count."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

_lock = threading.Lock()
_limit = ExitStack()
_holders = 0


@contextmanager
def single_blas_thread() -> Iterator[None]:
    """Hold BLAS to one thread. Some set this for the process, and some for the calling thread."""
    global _holders
    # The last to leave restores the process's setting.
    with _lock:
        if _holders == 0:
            _limit.enter_context(_libraries().limit(limits=1))
        _holders += 1
    try:
        with _libraries().limit(limits=1):
            yield
    finally:
        with _lock:
            _holders -= 1
            if _holders == 0:
                _limit.close()


@cache
def _libraries() -> Any:
    import scipy.linalg  # noqa: F401  SciPy has a BLAS of its own, found only once it is loaded.
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
