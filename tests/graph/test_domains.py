"""The interpreter's domains on small graphs, against answers worked by hand or by brute force."""

import logging

import numpy as np
import pytensor.tensor as pt
import pytest
from pymc.distributions.dist_math import log_diff_normal_cdf

from pymc_occam.core.hashing import combine
from pymc_occam.graph.constraints import is_indicator, support_slack
from pymc_occam.graph.elements import Elements
from pymc_occam.graph.hashing import Identities
from pymc_occam.graph.intervals import Intervals
from pymc_occam.graph.kinks import kinks
from pymc_occam.graph.linear import read_affine, read_design
from pymc_occam.graph.numeric.program import Program, evaluate
from pymc_occam.graph.traversal import dependents, is_affine

theta = pt.vector("theta", shape=(3,))
START = np.array([0.5, -1.0, 2.0])
DESIGN = np.array([[1.0, 0.0, 0.1], [1.0, 0.0, 0.1], [0.0, -3.0, 1e9], [2.0, 0.0, 0.0]])

# Each expression, whether it is affine, and whether it has a kink.
EXPRESSIONS = {
    "design": (DESIGN @ theta + 7, True, False),
    "rearranged": (pt.concatenate([theta[[2, 0]], theta.cumsum()])[:1].set(theta[0]), True, False),
    "fixed switch": (pt.switch(START > 0, theta, -theta / 4), True, False),
    "shape only": (theta * pt.ones_like(pt.abs(theta)), True, False),
    "product": (theta * theta[0], False, False),
    "link": (pt.sigmoid(DESIGN[:2] @ theta), False, False),
    "positive fold": (pt.abs(pt.exp(theta)), False, False),
    "fold": (pt.abs(theta) + 1, False, True),
    "hinge": (pt.switch(theta > 0, theta, 0.0), False, True),
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_affinity_and_smoothness(name):
    expression, affine, kinked = EXPRESSIONS[name]
    assert is_affine(expression, [theta]) == affine
    assert bool(list(kinks(expression, [theta]))) == kinked


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_intervals_hold_every_value(name):
    graph = Elements([EXPRESSIONS[name][0]], (theta, START), {})
    low, high = graph.interpret(Intervals(), np.stack([START - 1, START + 1]))(graph.outputs[0])
    points = START + np.random.default_rng(0).uniform(-1, 1, (200, 3))
    [values] = Program({theta: START}, graph.outputs)(points)
    assert np.isfinite(high - low).all()
    assert ((low <= values) & (values <= high)).all()


def test_the_forms_of_a_normal_interval_make_no_kink():
    assert not list(kinks(log_diff_normal_cdf(theta, 1.0, START + 1, START), [theta]))


def test_a_shape_is_no_dependence():
    filled = pt.ones_like(theta) * theta.shape[0]
    assert filled not in dependents([filled], [theta])


def test_equal_rows_alone_have_equal_hashes():
    graph = Elements([pt.sigmoid(DESIGN @ theta)], (theta, START), {})
    [names] = graph.interpret(Identities(), combine(1, np.arange(3))[None])(graph.outputs[0])
    np.testing.assert_array_equal(names[:, None] == names, (DESIGN[:, None] == DESIGN).all(axis=2))


def test_a_design_is_read_exactly_beside_a_large_offset():
    expression, rows, columns = DESIGN @ theta + 1e12, np.array([2, 0]), np.array([0, 2])
    found = read_affine(expression, (theta, START), rows, columns)
    np.testing.assert_array_equal(found.matrix, DESIGN[rows][:, columns])
    np.testing.assert_array_equal(found.offset, 1e12)
    sparse, _ = read_design(Program({theta: START}, [expression]), 3, np.arange(3), sparse=True)
    np.testing.assert_array_equal(sparse.toarray(), DESIGN)


def test_slack_is_positive_just_where_the_terms_are_finite():
    bounded = pt.switch((theta > -1.5) & ~(theta >= 2.5), -(theta**2), -np.inf)
    terms = pt.switch(np.array([True, False, True]), bounded, 0.0) + theta
    points = np.random.default_rng(0).uniform(-3, 3, (100, 3))
    values, *slack = Program({theta: START}, [terms, *support_slack(terms, theta)])(points)
    np.testing.assert_array_equal(np.min(slack, axis=0) > 0, np.isfinite(values))
    assert not list(kinks(terms, [theta]))


def test_a_mixture_does_not_inherit_the_support_of_a_component():
    component = pt.switch(theta > 0, -theta, -np.inf)
    assert evaluate(support_slack(component, theta), {theta: START})[0] == pytest.approx(START)
    assert len(support_slack(component.sum() - 1, theta)) == 1
    assert not support_slack(pt.logaddexp(component, -(theta**2)), theta)


@pytest.mark.parametrize(
    ("potential", "expected"),
    [
        (pt.switch((theta[0] > 0) & (theta[1] < 1), 0.0, -np.inf), True),
        (pt.log(theta > 0).sum(), True),
        (pt.switch((theta[0] > 0) | (theta[1] < 1), 0.0, -np.inf), False),
        (pt.switch(theta[0] > 0, -theta[0], -np.inf), False),
    ],
)
def test_indicators_are_conjunctions_of_inequalities(potential, expected):
    assert is_indicator(potential, [theta]) == expected


def test_an_operation_without_a_kernel_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, logger="pymc_occam.graph"):
        Program({theta: START}, [pt.sort(theta)])
    assert "no batched kernel" in caplog.text
