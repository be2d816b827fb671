"""What a worker receives, and what it does with it."""

import pickle
import threading
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

import cloudpickle

from pymc_occam.runtime.blas import single_blas_thread
from pymc_occam.runtime.progress import owning_screen

CACHED_OBJECTS = 8


@dataclass(frozen=True)
class Parcel:
    """One call of a task. It is pickled beforehand, so that any executor can carry a closure."""

    task: bytes
    item: bytes
    shared_digest: bytes
    shared: bytes | None
    # Dask would take two equal calls for one, and answer the second from the first.
    ticket: str = field(default_factory=lambda: uuid4().hex)


class _Cache(threading.local):
    """Shared objects by digest, oldest first. Compiled functions must not cross threads."""

    def __init__(self) -> None:
        self.objects: dict[bytes, Any] = {}


_cache = _Cache()


def run(parcel: Parcel) -> bytes | None:
    """Give the pickled result, or None to ask for the parcel again with its shared object."""
    objects = _cache.objects
    with single_blas_thread(), owning_screen():
        if parcel.shared_digest in objects:
            shared = objects.pop(parcel.shared_digest)
        elif parcel.shared is None:
            return None
        else:
            shared = pickle.loads(parcel.shared)
        objects[parcel.shared_digest] = shared
        if len(objects) > CACHED_OBJECTS:
            del objects[next(iter(objects))]
        return cloudpickle.dumps(pickle.loads(parcel.task)(shared, pickle.loads(parcel.item)))
