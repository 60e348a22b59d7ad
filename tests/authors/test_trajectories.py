"""Every optimizer and wrapper takes the steps that its oracle takes."""

import numpy as np
import pytest

from tests.authors import optimizers, papers, wrappers
from tests.authors.problem import START
from tests.authors.runs import RECORDED
from tests.support import assert_close

CASES = optimizers.CASES | wrappers.CASES
# The default run has those where optax's steps differ from the authors', and the most used.
QUICK = {
    *("adan", "rprop", "madgrad", "polyak_sgd", "fromage", "novograd", "lbfgs"),
    *("schedule_free_adamw", "reduce_on_plateau negative, relative"),
    *("sgd", "adamw", "lion", "adafactor", "prodigy"),
}
NAMES = [pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in QUICK)) for name in CASES]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", NAMES)
def test_trajectory(name):
    CASES[name].check()


def test_the_statement_of_mechanic_gives_the_authors_steps():
    points = list(papers.mechanic(papers.Momentum(0.5, 0), 0, 0.01, for_torch=True))
    for t, move in RECORDED["Mechanic"].items():
        assert_close(points[int(t) - 1] - START, np.array(move), rtol=1e-6, atol=1e-12)
