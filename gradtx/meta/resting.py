"""The equation that holds where an optimizer comes to rest, whatever it does besides descending.

It is found by running the optimizer on a constant gradient, with the params held still.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.core.trees.layout import Layout
from gradtx.meta.problem import Problem
from gradtx.meta.step import Arrays
from gradtx.meta.training_step import Carry
from gradtx.pytrees import PyTree, vdot, zeros_like
from gradtx.pytrees.arithmetic import random_like
from gradtx.rules.random import RandomRule

Response = Callable[[Arrays, Arrays], Arrays]
"""An optimizer's mean step, from a point and a gradient."""

_TOLERANCE = 0.01


def _may_decay(problem: Problem) -> bool:
    """A decay that is traced may be 0, and yet have a derivative."""
    plans = [plan for plan in problem.plan.walk() if plan.acts_on]
    decays = [getattr(p.tx, p.tx.decays) for p in plans if p.tx.decays and p.decayed]
    return any(isinstance(x, jax.core.Tracer) or np.any(x) for x in jax.tree.leaves(decays))


def only_descends(problem: Problem) -> bool:
    """Whether the optimizer declares that it rests where the gradient is zero."""
    links = [plan.tx for plan in problem.plan.walk() if plan.acts_on]
    is_plain = all(link.preserves_zero or isinstance(link, RandomRule) for link in links)
    return is_plain and not _may_decay(problem)


def mean_step(problem: Problem, point: Arrays, uphill: Arrays) -> Arrays:
    """Over the second half of a run, when momentum has built up and a warm-up is over."""

    def linear_loss(params: PyTree, _: Any) -> Array:
        leaves = Layout(params).leaves
        return 1 + vdot(uphill, [leaves[i] - p for i, p in zip(problem.moving, point, strict=True)])

    params = problem.all_params(problem.start._replace(params=point))
    probe = Problem(problem.name, linear_loss, problem.tx, params, steps=problem.steps)
    # Blocks of steps keep the memory of a derivative to the root of the run's length.
    side = max(1, math.isqrt(problem.steps))
    is_late = jnp.arange(side**2) >= side**2 // 2

    def step(loop: tuple[Carry, Arrays], share: Array) -> Any:
        carry, total = loop
        after, _ = probe.step(carry._replace(params=probe.start.params), [])
        moves = zip(total, after.params, probe.start.params, strict=True)
        total = [t + share.astype(t.dtype) * (new - old) for t, new, old in moves]
        return (after._replace(params=[]), total), None

    block = jax.checkpoint(lambda loop, shares: lax.scan(step, loop, shares))
    first = probe.start._replace(params=[]), zeros_like(probe.start.params)
    return lax.scan(block, first, (is_late / is_late.sum()).reshape(side, side))[0][1]


def rest_equation(
    problem: Problem,
    response: Response,
    gradient: Callable[[Arrays], Arrays],
    end: Arrays,
    eps: Any,
) -> tuple[Callable[[Arrays], Arrays], Array]:
    """The equation, and whether it is just the gradient. `eps` is the precision of each leaf."""
    grads = lax.stop_gradient(gradient(end))

    def at_end(grads: Arrays) -> Arrays:
        return response(end, grads)

    def sensitivity(key: Array) -> Arrays:
        return jax.jvp(at_end, (grads,), (random_like(key, grads, jax.random.rademacher),))[1]

    multiples = [jnp.stack([g, -g, 2 * g, -2 * g]) for g in grads]
    answers = lax.stop_gradient(jax.vmap(at_end)(multiples))
    slopes = lax.stop_gradient(jax.vmap(sensitivity)(jax.random.split(jax.random.key(0), 4)))

    is_odd, saturated, scales = jnp.array(True), [], []
    for p, (there, back, far, far_back), slope, unit in zip(end, answers, slopes, eps, strict=True):
        bias, swing = abs(there + back), abs(there - back)
        # A plain optimizer answers the opposite gradient with the opposite step.
        is_odd &= (bias - 2 * unit * abs(p)).max(initial=0) <= _TOLERANCE * swing.max(initial=0)
        # Where it steps by the gradient's sign, as Adam does, only a gradient of 0 lets it rest.
        is_flat = abs(abs(far - far_back) - swing) <= _TOLERANCE * swing
        saturated.append(is_flat & (bias < 0.9 * swing) & (swing > unit * abs(p) / _TOLERANCE))
        # This puts the steps in the gradient's units, which only helps the solver.
        size = jnp.sqrt((slope**2).mean(0))
        scales.append(jnp.where(size > 0, size, 1))

    is_gradient = is_odd & (not _may_decay(problem))

    def by_steps(x: Arrays, grads: Arrays) -> Arrays:
        rows = zip(saturated, grads, response(x, grads), scales, strict=True)
        return [jnp.where(by_sign, g, -step / scale) for by_sign, g, step, scale in rows]

    return lambda x: lax.cond(is_gradient, lambda _, g: g, by_steps, x, gradient(x)), is_gradient
