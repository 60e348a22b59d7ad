"""Line searches and L-BFGS on the loss `wells`: by SciPy where it has one, and else in NumPy."""

import numpy as np
from numpy.linalg import norm
from scipy.optimize import line_search

from tests.authors.problem import SIZE, START, wells, wells_gradient

# Later steps are so near the minimum that rounding decides which trial succeeds.
STEPS = 10


def wolfe(c1=1e-4, c2=0.9):
    """SciPy's search for the strong Wolfe conditions (Nocedal and Wright, 2006), from 1."""
    return lambda x, d, last: line_search(wells, wells_gradient, x, d, c1=c1, c2=c2)[0]


def armijo(c, shrink, grow, largest):
    """Armijo, 1966, starting from a multiple of the last rate (Vaswani et al., 2019)."""

    def search(x, d, last):
        rate = min(grow * last, largest)
        while wells(x + rate * d) > wells(x) + c * rate * wells_gradient(x) @ d:
            rate *= shrink
        return rate

    return search


def steepest(lr, search):
    x, rate = START, 1
    for _ in range(STEPS):
        d = -lr * wells_gradient(x)
        rate = search(x, d, rate)
        x = x + rate * d
        yield x


def lbfgs(memory, search, scaled=True):
    """Liu and Nocedal, 1989, by BFGS updates of a whole matrix and not by the two loops."""
    x, rate, pairs, eye = START, 1, [], np.eye(SIZE)
    for _ in range(STEPS):
        # A pair of negative curvature is ignored, but still pushes an older one out.
        usable = [(s, y) for s, y in pairs[-memory:] if s @ y > 0]
        if usable:
            s, y = usable[-1]
            scale = s @ y / (y @ y)
        else:
            scale = 1 if pairs else min(1, 1 / norm(wells_gradient(x)))
        inverse = scale * eye if scaled else eye
        for s, y in usable:
            v = eye - np.outer(y, s) / (s @ y)
            inverse = v.T @ inverse @ v + np.outer(s, s) / (s @ y)
        d = -inverse @ wells_gradient(x)
        rate = search(x, d, rate)
        pairs.append((rate * d, wells_gradient(x + rate * d) - wells_gradient(x)))
        x = x + rate * d
        yield x
