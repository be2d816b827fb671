"""The result of normalising one model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Complexity:
    """A model's complexity: the log of its greatest likelihood, summed over all possible data.

    Attributes
    ----------
    value : float
        In nats. It is ``inf`` if the sum diverges.
    mcse : float
        The Monte Carlo standard error of `value`; 0 if it is exact. For FIA it is the error of
        the integral, and not of the approximation.
    method : str
        ``"exact"``, ``"monte-carlo"`` or ``"fia"``.
    reason : str
        How the value was found or, if it is infinite, the parameter at fault and the remedies.
    """

    value: float
    mcse: float
    method: str
    reason: str

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        error = f" ± {self.mcse:.2g}" if self.mcse else ""
        return f"Complexity {self.value:.6g}{error} nats ({self.method}). {self.reason}"
