"""The manual's case studies, run as they are printed, agree with SciPy and statsmodels."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize, special, stats


def run(page):
    text = (Path(__file__).parent.parent / "docs" / f"{page}.md").read_text()
    names = {}
    for cell in re.findall(r"```\{code-cell\}\n(.*?)```", text, re.DOTALL):
        exec(cell, names)
    plt.close("all")
    return names


def maximum(log_likelihood, start):
    return -optimize.minimize(lambda x: -log_likelihood(*x), start, method="Nelder-Mead").fun


def test_pooling():
    page = run("pooling")
    counts, population = page["data"][["cancer", "population"]].to_numpy().T[..., None]
    nodes, weights = special.roots_hermitenorm(400)

    def marginal(level, spread):
        given = stats.poisson.pmf(counts, population * np.exp(level + spread * nodes))
        return np.log(given @ weights / weights.sum()).sum()

    assert page["result"].table.index.tolist() == ["partial", "complete", "none"]
    assert page["fit"].log_likelihood == pytest.approx(maximum(marginal, [-5.6, 0.2]), abs=0.01)


def test_survival():
    page = run("survival")
    days, decades, died = (page[name].to_numpy() for name in ("days", "decades", "died"))
    for name, family in {"weibull": stats.weibull_min, "lognormal": stats.lognorm}.items():

        def censored(level, age, log_shape, family=family):
            law = np.exp(log_shape), 0, np.exp(level + age * decades)
            return np.where(died, family.logpdf(days, *law), family.logsf(days, *law)).sum()

        expected = maximum(censored, [6, -1, 0.5])
        assert page["result"].fits[name].log_likelihood == pytest.approx(expected, abs=1e-3)


def test_people():
    page = run("people")
    result, steps = page["result"], page["steps"]
    designs = {
        "even": steps,
        "free": (np.eye(5)[page["first"]] - np.eye(5)[page["second"]])[:, 1:],
        "circular": sm.add_constant(steps),
    }
    assert result.best.tolist() == ["circular"] * 6 + ["even"] * 2
    for person, chosen in page["chosen"].iterrows():
        for name, design in designs.items():
            if name == "circular" and person > 6:  # The unconstrained slope has the wrong sign.
                design = np.ones(10)
            expected = sm.GLM(np.c_[chosen, 20 - chosen], design, sm.families.Binomial()).fit().llf
            assert result[person].fits[name].log_likelihood == pytest.approx(expected, abs=1e-6)
