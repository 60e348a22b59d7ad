"""Every optimizer and wrapper takes the steps that its oracle takes."""

import numpy as np
import pytest

from tests.authors import optimizers, papers, wrappers
from tests.authors.problem import START
from tests.authors.runs import RECORDED
from tests.support import assert_close

CASES = optimizers.CASES | wrappers.CASES


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", CASES)
def test_trajectory(name):
    CASES[name].check()


def test_the_statement_of_mechanic_gives_the_authors_steps():
    points = list(papers.mechanic(papers.Momentum(0.5, 0), 0, 0.01, for_torch=True))
    for t, move in RECORDED["Mechanic"].items():
        assert_close(points[int(t) - 1] - START, np.array(move), rtol=1e-6, atol=1e-12)
