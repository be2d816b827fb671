"""A Potential may be data, a prior or a constraint, and only the user knows which."""

from collections.abc import Mapping

from pytensor.graph import Variable

from pymc_occam.errors import UnsupportedModelError
from pymc_occam.model.outcomes import Point
from pymc_occam.model.snapshot import Node
from pymc_occam.model.walls import is_indicator


def sort_potentials(
    potentials: list[Node], roles: Mapping[str, str], at: Point
) -> tuple[list[Node], dict[str, Variable]]:
    """The Potentials that are observations, and those that may forbid some parameters."""
    known = [potential.name for potential in potentials]
    if unknown := [name for name in roles if name not in known]:
        raise ValueError(f"There is no Potential {unknown[0]!r}; the model has {known}.")
    if unsaid := [name for name in known if name not in roles]:
        example = dict.fromkeys(unsaid, "likelihood")
        raise UnsupportedModelError(
            f"The Potential {unsaid[0]!r} could be part of the likelihood, a prior or a "
            f"constraint. Say which, as in Candidate(model, potentials={example}); "
            'the other roles are "prior" and "constraint".'
        )
    limits = {}
    for potential in potentials:
        role = roles[potential.name]
        if role == "constraint" and not is_indicator(potential.expression, at.starts.keys()):
            raise UnsupportedModelError(
                f"The Potential {potential.name!r} is not a hard constraint that can be read. "
                "Write it as pm.math.switch(a < b, 0, -np.inf), joining inequalities with &; or, "
                'if it is only a soft penalty, give it the role "prior".'
            )
        if role != "likelihood":
            limits[potential.name] = potential.expression
    return [potential for potential in potentials if potential.name not in limits], limits
