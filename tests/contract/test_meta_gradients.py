"""Derivatives through every transformation are the true ones, with a dead unit present."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.contract.catalogue import every_transformation, has_link
from tests.support import assert_close, central_differences, draw, step

pytestmark = [every_transformation, pytest.mark.usefixtures("x64")]

# The second row of w gets no gradient, and starts at 0 so that weight decay gives it none either.
ALIVE = np.float32([[1], [0]])


def inner_loss(params, _):
    return jnp.sum(jnp.cos(params["w"] * ALIVE + 0.3 * params["b"])) + jnp.sum(params["b"] ** 4) / 9


def outer_loss(tx, start):
    if any(link.per_example for link in tx.walk()):
        return private_outer_loss(tx, start)
    start = start | {"w": start["w"] * ALIVE}
    params = gradtx.meta.unroll(inner_loss, tx, start, steps=4).params
    return sum(jnp.sum(jnp.sin(leaf + 1)) for leaf in params.values())


def private_outer_loss(tx, start):
    def body(carry, _):
        return step(tx, *carry, jax.grad(inner_loss)(carry[0], None)), None

    (params, _), _ = jax.lax.scan(body, (start, tx.init(start)), length=4)
    return sum(jnp.sum(jnp.sin(leaf + 1)) for leaf in params.values())


def learnable(tx):
    """The positions of the leaves of tx that can be moved both ways."""
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(tx)]
    values = jax.tree.leaves(tx)
    # Counts are whole, and the rest would go under a root if they went below 0.
    edges = ("eps_root", "initial_scale", "initial_accumulator_value", "min_norm", "eps")
    return [
        i
        for i, (path, value) in enumerate(zip(paths, values, strict=True))
        if "every_k" not in path and not (value == 0 and path.endswith(edges))
        if not (value == 1 and path.endswith(".b2"))  # where SM3 turns from an average to a sum
    ]


def test_first_and_second_derivatives_match_central_differences(tx):
    leaves, treedef = jax.tree.flatten(tx)
    chosen = learnable(tx)

    def loss(point):
        # Hyperparameters move by a factor, or from 0 by a sum, so that one step size suits all.
        moved = dict(zip(chosen, point["hyper"], strict=True))
        values = [x + (x or 1) * (moved[i] - 1) if i in moved else x for i, x in enumerate(leaves)]
        return outer_loss(treedef.unflatten(values), point["start"])

    point = {"hyper": np.ones(len(chosen)), "start": draw(0, np.float64)}
    along = jax.tree.map(lambda x: np.cos(np.arange(x.size)).reshape(x.shape), point)
    evaluate = jax.jit(lambda point: jax.jvp(jax.value_and_grad(loss), (point,), (along,)))
    if has_link(tx, "scale_by_galore", "scale_by_zoom_linesearch"):
        with pytest.raises(TypeError, match=r"cannot be differentiated.*since"):
            evaluate(point)
        return
    (_, gradient), (forward_slope, curvature) = evaluate(point)

    expected = central_differences(lambda x: evaluate(x)[0][0], point, h=1e-7)
    assert_close(gradient, expected, rtol=1e-5, atol=1e-6)
    assert_close(forward_slope, gradtx.tree.vdot(expected, along), rtol=1e-5, atol=1e-5)

    def gradient_at(h):
        return evaluate(jax.tree.map(lambda x, v: x + h * v, point, along))[0][1]

    bend = jax.tree.map(lambda a, b: (a - b) / 2e-7, gradient_at(1e-7), gradient_at(-1e-7))
    assert_close(curvature, bend, rtol=1e-4, atol=1e-5)


@pytest.mark.exhaustive
def test_float32_derivatives_are_finite(tx):
    if not has_link(tx, "scale_by_galore", "scale_by_zoom_linesearch"):
        with jax.enable_x64(False):
            slopes = jax.jit(jax.grad(outer_loss, (0, 1)))(tx, draw(0))
        assert all(np.isfinite(x).all() for x in jax.tree.leaves(slopes))
