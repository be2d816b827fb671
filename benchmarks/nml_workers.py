"""A long NML job on two workers beside one, with the workers' start included."""

import time

from harness import in_new_process, report
from nml import large_tree

import pymc_occam as oc


def run(cores):
    model, start = large_tree(), time.perf_counter()
    result = oc.complexity(model, mcse=0.008, random_seed=1, cores=cores, progressbar=False)
    return time.perf_counter() - start, result.value


if __name__ == "__main__":
    (one, value), (two, again) = in_new_process(run, 1), in_new_process(run, 2)
    assert value == again, "The number of workers changed the result."
    report("NML of a 20-parameter tree to 0.008, two workers", two, "one", one, 1.6)
