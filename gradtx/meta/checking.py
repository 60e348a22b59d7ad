"""Whether a meta-gradient predicts what a small change really does."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.meta.inputs import as_loss, is_trainable
from gradtx.meta.modules import Model
from gradtx.numerics import safe_divide, widen
from gradtx.pytrees import PyTree, global_norm, vdot


class GradientCheck(NamedTuple):
    """What `check_gradient` returns.

    Args:
        predicted: The slope along the direction, by the gradient.
        measured: The slope by central differences.
        error: Their difference, as a share of the larger.
        smoothness: Between −1 and 1: how far the trained params move the same way over two equal
            changes in a row. It is near 1 for smooth training, and 0 or below for chaos.
    """

    predicted: Array
    measured: Array
    error: Array
    smoothness: Array


def check_gradient(
    train: Callable[[PyTree], PyTree],
    outer_loss: Callable[[PyTree], Array],
    point: PyTree,
    gradient: PyTree,
    *,
    step: float,
    direction: PyTree = None,
) -> GradientCheck:
    """Compares a meta-gradient with finite differences, at the cost of three trainings.

        smoothness = Σ d·sign(θ₀ − θ₋)·sign(θ₊ − θ₀) / Σ d,   with d = |θ₊ − θ₋|

    θ₋, θ₀ and θ₊ are the trained params at the point, and one step to either side of it.

    Args:
        train: A function from the point to the trained params. JAX need not be able to trace it.
        outer_loss: A function of those params.
        point: Any pytree, such as a `Learnable` or the examples' weights.
        gradient: The meta-gradient of `outer_loss(train(point))`.
        step: How far to move to either side. Choose the size of the change that you plan to make.
        direction: A tree like the point, whose length is ignored. The default is the gradient's, or
            all ones if that is zero or not finite.

    Returns:
        A `GradientCheck`.

    Examples:
        >>> def train(rate):
        ...     return gradtx.meta.unroll(lambda p, _: p**2, gradtx.sgd(rate), 1.0, steps=3).params
        >>> found = gradtx.meta.check_gradient(train, abs, 0.1, jax.grad(train)(0.1), step=1e-2)
        >>> bool(found.error < 1e-3), float(found.smoothness)
        (True, 1.0)

    References:
        Engstrom et al., 2025, https://arxiv.org/abs/2503.13751
    """
    if not 0 < step < math.inf:
        raise ValueError(f"check_gradient: step must be positive and finite, got {step}.")
    model = Model(point)

    def like_point(tree: PyTree, what: str) -> list[Array]:
        view = model.layout.view(tree, f"check_gradient: {what}")
        return [
            jnp.asarray(view[i]) if is_trainable(view[i]) else 0 * x
            for i, x in model.floats.items()
        ]

    slopes = like_point(gradient, "gradient")
    if direction is None:
        is_usable = jnp.isfinite(size := global_norm(slopes)) & (size > 0)
        way = [jnp.where(is_usable, g.conj(), 1) for g in slopes]
    else:
        way = like_point(jax.tree.map(lambda x: 1.0 * x, direction), "direction")
    way = [x / global_norm(way) for x in way]

    def trained(move: float) -> PyTree:
        pairs = zip(model.floats.values(), way, strict=True)
        return train(model.with_floats([(x + move * v).astype(x.dtype) for x, v in pairs]))

    ends = [trained(move) for move in (-step, 0.0, step)]
    low, high = (as_loss(outer_loss(x), "check_gradient: outer_loss") for x in ends[::2])
    predicted, measured = vdot([g.conj() for g in slopes], way), (high - low) / (2 * step)
    error = safe_divide(abs(predicted - measured), jnp.maximum(abs(predicted), abs(measured)))

    agreement = total = jnp.zeros(())
    for leaves in zip(*(Model(x).floats.values() for x in ends), strict=True):
        before, here, after = map(widen, leaves)
        turns = (jnp.sign(here - before).conj() * jnp.sign(after - here)).real
        agreement += (abs(after - before) * turns).sum()
        total += abs(after - before).sum()
    return GradientCheck(predicted, measured, error, jnp.where(total == 0, 1, agreement / total))
