"""One question under every criterion: does a new way of teaching economics raise grades?

The data are Spector and Mazzeo's (1980), as statsmodels ships them: for each of 32 students,
whether the grade improved, the grade point average, a test score, and the teaching method.

Run: python examples/side_by_side.py
"""

from pathlib import Path

import numpy as np
import pymc as pm
from statsmodels.datasets import spector

import pymc_occam as oc

OUTPUT = Path(__file__).with_name("output")
PREDICTORS = {
    "method": ["PSI"],
    "average": ["GPA"],
    "average + method": ["GPA", "PSI"],
    "average + method + test": ["GPA", "PSI", "TUCE"],
}


def logistic_regression(predictors, improved):
    scaled = (predictors - predictors.mean()) / predictors.std()
    design = np.column_stack([np.ones(len(scaled)), scaled])
    with pm.Model(coords={"term": ["intercept", *predictors]}) as model:
        beta = pm.Normal("beta", 0, 1.5, dims="term")
        pm.Bernoulli("improved", logit_p=pm.Data("design", design) @ beta, observed=improved)
    return model


def main():
    data = spector.load_pandas().data
    models = {
        name: logistic_regression(data[columns], data["GRADE"])
        for name, columns in PREDICTORS.items()
    }
    traces = {
        name: pm.sample(model=model, chains=2, cores=1, random_seed=1, quiet=True)
        for name, model in models.items()
    }

    # The decision, under a prior worth two students who are as likely to improve as not.
    prior = oc.DirichletProcess(2, pm.Bernoulli.dist(0.5))
    result = oc.compare(models, prior=prior, random_seed=1)
    table = oc.criteria(models, idata=traces)
    table.insert(0, "decision", result.table["utility"])
    print(result, table, sep="\n\n")

    OUTPUT.mkdir(exist_ok=True)
    result.to_html(OUTPUT / "side_by_side.html", criteria=table, title="Teaching and grades")
    oc.plot_compare(result).savefig(OUTPUT / "comparison.png", dpi=150)
    oc.plot_ranks(table).savefig(OUTPUT / "ranks.png", dpi=150)
    print(f"\nThe page and the figures are in {OUTPUT}")


if __name__ == "__main__":
    main()
