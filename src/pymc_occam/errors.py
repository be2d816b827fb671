"""The refusals. Each message says which model, which variable, and what to do."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager


class OccamError(Exception):
    """Base class of every refusal. `model` is the candidate at fault, if one is."""

    model: Hashable | None = None

    def __str__(self) -> str:
        return self.reason if self.model is None else f"Model {self.model!r}: {self.reason}"

    @property
    def reason(self) -> str:
        """The message without the model's name."""
        return super().__str__()


class UnsupportedModelError(OccamError):
    """The model has a feature for which no right answer can be given."""


class IncomparableError(OccamError):
    """The candidates' scores are not on one scale."""


class FitError(OccamError):
    """A maximum or an integral could not be found to the accuracy promised."""


class FormatError(OccamError, ValueError):
    """A tree or a file is not a saved comparison that can be opened."""


@contextmanager
def naming(model: str) -> Iterator[None]:
    """Put the model's name in front of any refusal raised inside."""
    try:
        yield
    except OccamError as error:
        error.model = model
        raise


@contextmanager
def explaining(what_failed: str) -> Iterator[None]:
    """Put what could not be done in front of the reason for a model's refusal raised inside."""
    try:
        yield
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{what_failed}: {error}") from None


def for_each[Item, Result](
    task: Callable[[Item], Result], items: Mapping[str, Item]
) -> dict[str, Result]:
    """The task's result for every model, or one refusal that names all the models refused."""
    results, refusals = {}, []
    for name, item in items.items():
        try:
            with naming(name):
                results[name] = task(item)
        except OccamError as error:
            refusals.append(error)
    if len(refusals) > 1:
        raise type(refusals[0])("\n".join(map(str, refusals))) from refusals[0]
    if refusals:
        raise refusals[0]
    return results


def for_each_name[Result](task: Callable[[str], Result], names: Iterable[str]) -> dict[str, Result]:
    return for_each(task, {name: name for name in names})
