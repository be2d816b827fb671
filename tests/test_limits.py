"""Work past a stated limit is refused before it takes memory or time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces RLIMIT_AS.")

# Each call, and the limit that its refusal must state.
CALLS = {
    "oc.compare(several(2), draws=10**10)": "10,000,000",
    "oc.compare(several(100), draws=10**7)": "500,000,000",
    "oc.sensitivity(several(100), stats.norm(), draws=10**7)": "500,000,000",
    "oc.recovery(several(30), draws=10**7)": "500,000,000",
    "oc.posterior_bootstrap(wide(100), draws=10**7)": "500,000,000",
    "drawn.cdf(np.zeros(10**6))": "500,000,000",
    "drawn.probability(np.zeros(10**6))": "500,000,000",
    "drawn.quantile(np.zeros(10**6))": "500,000,000",
    "oc.fit(wide(20_000))": "5,000",
    "oc.fit(wide(10**9))": "5,000",
    "oc.fit(choosing(10**9))": "20,000",
    "oc.DirichletProcess(1e9, stats.multivariate_normal([0, 0])).sample(1)": "30,000,000",
    "oc.entropy(np.arange(10**5), draws=10**7)": "20,000,000,000",
    "oc.compare({'a': sloped(10**4)}, prior=oc.DirichletProcess(1, uniform))": "50,000,000",
    "oc.markov_chain('ab' * 50, order=40)": "4,194,304",
    "oc.complexity(logistic(61), method='monte-carlo')": "60 parameters",
    "oc.compare({'a': binomial(4 * 10**8, 10**9)}).to_elpd()": "20,000,000",
}

SCRIPT = """
import json, resource, sys, time
import numpy as np, psutil, pymc as pm, pymc_occam as oc
from scipy import stats
from models import Y5, binomial, built, normal, regression

def several(count):
    return dict.fromkeys(range(count), normal())

def wide(size):
    return built(lambda: pm.Normal("y", pm.Normal("b", shape=size).sum(), observed=Y5))

def choosing(upper):
    return built(lambda: pm.Poisson("y", pm.DiscreteUniform("rate", 1, upper), observed=Y5))

def sloped(rows):
    return regression("poisson", np.linspace(0, 1, rows)[:, None], np.arange(rows) % 3)

def logistic(size):
    x = np.random.default_rng(0).normal(size=(200, size))
    return regression("logistic", x, np.arange(200) % 2)

drawn = oc.DirichletProcess(0).posterior(Y5).sample(4000)
uniform = stats.randint(0, 10**5)
oc.compare(several(2))  # Libraries and threads reserve address space when they are first used.
cap = psutil.Process().memory_info().vms + 2**29
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 30,) * 2)

outcomes = {}
for call in sys.argv[1:]:
    try:
        eval(call)
        outcomes[call] = "accepted"
    except (ValueError, oc.OccamError) as error:
        outcomes[call] = str(error)
    except MemoryError:
        outcomes[call] = "out of memory"
print(json.dumps(outcomes))
"""


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, "-c", SCRIPT, *CALLS]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("call", CALLS)
def test_the_refusal_states_the_limit(call, outcomes):
    assert CALLS[call] in outcomes[call]
