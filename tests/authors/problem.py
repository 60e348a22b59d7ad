"""The problem that gradtx and each oracle solve. It needs only NumPy.

A point is one vector, of which the first three elements are the leaf `b` and the rest the leaf `w`.
"""

import numpy as np

STEPS, SIZE = 24, 27
LEAVES = {"b": slice(0, 3), "w": slice(3, SIZE)}
MATRIX = (4, 6)
_T, _I = np.arange(STEPS)[:, None], np.arange(SIZE)

# `b` starts at zero, as a bias does.
START = np.where(_I < 3, 0.0, np.cos(1.7 * _I))
# The minimum jumps about, by more at later elements, so that gradients change their signs.
TARGETS = 2 * np.sin(2.3 * _I + 1) + (0.2 + _I / 9) * np.sin(1.1 * _T * (_I + 1) + _I)
CURVATURES = np.tile(0.6 + 0.5 * np.sin(_I + 0.5), (STEPS, 1))
CURVATURES[0, LEAVES["w"]] = 0  # a leaf whose first gradient is zero
CURVATURES[4] *= 8  # a spike
CURVATURES[9] = 0  # a step with no gradient at all
CURVATURES[:, 5] = 0  # an element that never has one
CURVATURES[12:, 6] *= -1  # one that turns concave
CURVATURES[14:, LEAVES["b"]] *= 1e-3  # a leaf whose gradients fade

# Factors for a rate: a warm-up from 0 and then a decay, or one whose first step counts.
WARM_UP = np.minimum(_T[:, 0] / 4, 1) * 0.95 ** _T[:, 0]
EARLY_WARM_UP = np.minimum((_T[:, 0] + 1) / 4, 1) * 0.95 ** _T[:, 0]

# For `reduce_on_plateau`: progress, a tie, a gain below the tolerance, and two long stalls.
LOSSES = np.array([9, 7, 7, 6.99, 8, 5, 4, 6, 6, 6, 6, 6, 3, 5, 5, 2, 4, 4, 4, 4, 4, 4, 4, 4])


def loss(x, curvature, target):
    return (curvature * (x - target) ** 2).sum() / 2


def gradient(x, t):
    return CURVATURES[t] * (x - TARGETS[t])


def wells(x):
    """A loss that is the same at every step, couples the elements, and is concave at the start."""
    return ((x**2 - 9) ** 2).sum() / 36 + ((x[1:] - x[:-1] - 0.3) ** 2).sum() / 8


def wells_gradient(x):
    pull = (x[1:] - x[:-1] - 0.3) / 4
    return x * (x**2 - 9) / 9 + np.append(0, pull) - np.append(pull, 0)


def as_tree(x, shape=MATRIX):
    batch = x.shape[:-1]
    return {"b": x[..., LEAVES["b"]], "w": x[..., LEAVES["w"]].reshape(*batch, *shape)}
