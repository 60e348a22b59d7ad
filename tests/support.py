"""Helpers that the tests share."""

import json
from pathlib import Path

import chex
import jax
import numpy as np

import gradtx

ROOT = Path(__file__).parent.parent
SHAPES = {"b": (3,), "w": (2, 3)}


def draw(seed, dtype=np.float32, shapes=SHAPES):
    rng = np.random.default_rng(seed)

    def leaf(shape):
        real, imag = rng.standard_normal((2, *shape))
        return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real, dtype)

    return {name: leaf(shape) for name, shape in shapes.items()}


def draws(steps, dtype=np.float32, shapes=SHAPES):
    return [draw(seed, dtype, shapes) for seed in range(1, steps + 1)]


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def step(tx, params, state, grads, lib=gradtx):
    updates, state = tx.update(grads, state, params)
    return lib.apply_updates(params, updates), state


def train(tx, params, gradients, state=None, lib=gradtx):
    """The params and the state after a step on each gradient, with no jit."""
    state = tx.init(params) if state is None else state
    for grads in gradients:
        params, state = step(tx, params, state, grads, lib)
    return params, state


def scan_train(tx, params, stacked):
    def body(carry, grads):
        return step(tx, *carry, grads), None

    return jax.lax.scan(body, (params, tx.init(params)), stacked)[0]


def outputs(tx, gradients, params=None):
    """The update for each gradient, at fixed params."""
    state, result = tx.init(gradients[0] if params is None else params), []
    for grads in gradients:
        updates, state = tx.update(grads, state, params)
        result.append(updates)
    return result


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    """Also fails on a NaN that both sides have."""
    chex.assert_trees_all_equal_structs(actual, expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        ours, theirs = np.asarray(ours, complex), np.asarray(theirs, complex)
        np.testing.assert_allclose(ours, theirs, rtol, atol, equal_nan=False)


def central_differences(function, point, h=1e-6):
    """The gradient of a scalar function of a pytree. The shifted points skip all range checks."""
    leaves, treedef = jax.tree.flatten(point)
    leaves = [np.asarray(leaf, np.float64) for leaf in leaves]

    def slope(position, index):
        values = []
        size = h * (abs(leaves[position][index]) or 1)
        for shift in (size, -size):
            moved = [leaf.copy() for leaf in leaves]
            moved[position][index] += shift
            values.append(function(treedef.unflatten(moved)))
        return (values[0] - values[1]) / (2 * size)

    return treedef.unflatten(
        np.reshape([slope(k, index) for index in np.ndindex(leaf.shape)], leaf.shape)
        for k, leaf in enumerate(leaves)
    )


def reference_cases(system):
    return json.loads((ROOT / "tests" / "reference" / f"{system}.json").read_text())["cases"]
