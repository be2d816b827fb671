"""Send a list of items to an executor, and gather the results in order."""

import hashlib
import pickle
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any

import cloudpickle

from pymc_occam.runtime.worker import Parcel, run

# A larger shared object is sent only to a worker that turns out to lack it.
_ALWAYS_SENT_BYTES = 2**18
_BYTES_IN_FLIGHT = 2**28


class Job:
    """One `map`. It keeps what is finished, so another executor can take over from a broken one."""

    def __init__(
        self, task: Callable, shared: object, items: Sequence, advance: Callable[[], None]
    ) -> None:
        self._task = cloudpickle.dumps(task)
        self._shared = cloudpickle.dumps(shared)
        # Named by content, so an object that has changed is never served from a stale copy.
        self._digest = hashlib.sha256(self._shared).digest()
        self._items = items
        self._advance = advance
        self._results: dict[int, Any] = {}
        self._running: dict[Future, int] = {}

    @property
    def finished(self) -> int:
        """The number of items with a result."""
        return len(self._results)

    @property
    def affordable_window(self) -> int:
        """How many items may be sent at once to an executor, which does not tell its size."""
        return min(max(_BYTES_IN_FLIGHT // len(self._shared), 16), 1024)

    def finish_on(self, executor: Executor, window: int) -> list:
        """Run the items that have no result yet, `window` at a time, and give all the results."""
        indices = range(len(self._items))
        small = len(self._shared) <= _ALWAYS_SENT_BYTES
        waiting = deque((index, small) for index in indices if index not in self._results)
        running = self._running
        running.clear()
        while waiting or running:
            while waiting and len(running) < window:
                index, with_shared = waiting.popleft()
                running[executor.submit(run, self._parcel(index, with_shared))] = index
            # Without a timeout, Windows would not notice Ctrl-C.
            for future in wait(running, timeout=0.5, return_when=FIRST_COMPLETED).done:
                index, answer = running.pop(future), future.result()
                if answer is None:
                    waiting.appendleft((index, True))
                else:
                    self._results[index] = pickle.loads(answer)
                    self._advance()
        return [self._results[index] for index in indices]

    def cancel(self) -> None:
        """Withdraw what has not started, from an executor that is not ours to stop."""
        for future in self._running:
            future.cancel()

    def settle(self) -> None:
        """Let the executor take up what was just sent: loky cannot be killed cleanly before."""
        deadline = time.monotonic() + 1
        for future in self._running:
            while not (future.running() or future.done()) and time.monotonic() < deadline:
                time.sleep(0.001)

    def _parcel(self, index: int, with_shared: bool) -> Parcel:
        item = cloudpickle.dumps(self._items[index])
        return Parcel(self._task, item, self._digest, self._shared if with_shared else None)
