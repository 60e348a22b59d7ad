"""Gradients that are tiny or huge, blocks that are idle, and directions that change their rank."""

import numpy as np
import pytest

import gradtx
from tests.support import assert_close, draw, draws, jitted, outputs

STACK = gradtx.DimensionNumbers(1, 2)


@pytest.mark.parametrize("preconditioning", ["frobenius", "spectral", "aol", "schatten"])
def test_muons_step_does_not_depend_on_the_size_of_the_gradient(preconditioning):
    tx = jitted(gradtx.scale_by_muon(eps=1e-30, preconditioning=preconditioning))
    g = draw(0, np.float32, {"w": (4, 6)})["w"]
    (usual,) = outputs(tx, [g])
    assert 0.6 < np.linalg.svdvals(usual).min() < np.linalg.svdvals(usual).max() < 1.25
    for size in 1e-8, 1e-23, 1e25:
        assert_close(outputs(tx, [size * g]), [usual], 0, 1e-4)
    assert_close(outputs(tx, [0 * g]), [0 * g])


def test_adaptive_muon_scales_each_matrix_of_a_stack_by_its_own_gradient():
    tx = gradtx.scale_by_muon(nesterov=False, adaptive=True, weight_dimension_numbers=STACK)
    (step,) = outputs(jitted(tx), [np.float32([[[1]], [[300]]])])
    assert_close(step[1], 300 * step[0])


@pytest.mark.parametrize("at_first", [0, 1e-7])
@pytest.mark.parametrize("layout", ["stack", "blocks"])
def test_shampoo_wakes_an_idle_block_and_leaves_the_other_alone(layout, at_first):
    options = {"weight_dimension_numbers": STACK} if layout == "stack" else {"block_size": 4}
    shape = (2, 4, 4) if layout == "stack" else (8, 4)
    # Multiples of an orthogonal matrix Q, so that L = R = Σ size², and the step is known.
    q = np.linalg.qr(draw(0, np.float32, {"w": (4, 4)})["w"])[0]
    sizes = np.float32([[2, at_first], [3, 5], [1, 10]])
    gradients = [np.multiply.outer(pair, q).reshape(shape) for pair in sizes]
    steps = outputs(jitted(gradtx.scale_by_shampoo(**options)), gradients)[1:]
    expected = [np.multiply.outer(pair, q).reshape(shape) for pair in ([3 / 2, 1], [1 / 2, 2])]
    assert_close(steps, expected, 0, 1e-4)


def test_an_idle_matrix_does_not_take_the_others_grafted_step():
    gradients = [g["w"] for g in draws(2, np.float32, {"w": (2, 8, 8)})]
    gradients[0][1] = 0
    tx = gradtx.shampoo(1.0, b1=None, weight_dimension_numbers=STACK)
    busy, _ = outputs(jitted(tx), gradients)[1]
    assert 0.5 < np.sqrt(np.mean(busy**2)) < 2


def test_soaps_second_moments_follow_their_directions_when_those_swap_ranks():
    noise = 0.1 * np.random.default_rng(0).standard_normal((111, 2, 2))
    gradients = list(np.float32(noise + ([np.diag([1, 0.1])] * 100 + [np.diag([1, 30])] * 11)))
    # The eigenvectors are the coordinate axes, along which SOAP is Adam: −1.0 and −0.66.
    ages, diagonals = np.arange(111)[::-1], np.diagonal(gradients, axis1=1, axis2=2)
    mean, square = (np.average(x, 0, 0.95**ages) for x in (diagonals, diagonals**2))
    step = outputs(jitted(gradtx.soap(1.0)), gradients)[-1]
    assert_close(np.diag(step), -mean / np.sqrt(square), 0, 0.02)
