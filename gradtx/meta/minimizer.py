"""Whether an optimizer comes to rest where the loss's gradient is zero, as `implicit` assumes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core.trees.layout import Layout
from gradtx.meta.problem import Problem
from gradtx.meta.runtime import require
from gradtx.meta.step import Arrays, Carry
from gradtx.pytrees import PyTree, global_norm, vdot
from gradtx.rules.random import RandomRule

_WEIGHT_DECAY = (
    "implicit: weight decay in tx leads to a point that is not a minimum of the loss. Set it to 0, "
    "and add a penalty to loss_fn."
)
_ONE_SIDED = (
    "implicit: tx does more here than follow the gradient, as with an active constraint, a "
    "proximal step or weight decay, so its end is not a minimum of the loss. Use unroll, or put "
    "the constraint or the penalty in loss_fn."
)
_TOLERANCE = 0.01


def require_minimizer(problem: Problem, end: Arrays, loss: Callable[[Arrays], Array]) -> Arrays:
    """`end`, which cannot be computed without the check that the optimizer minimizes `loss`."""
    plans = [plan for plan in problem.plan.walk() if plan.acts_on]
    if decays := [getattr(p.tx, p.tx.decays) for p in plans if p.tx.decays and p.decayed]:
        end = require(end, global_norm(lax.stop_gradient(decays)), 0, _WEIGHT_DECAY)
    if all(p.tx.preserves_zero or isinstance(p.tx, RandomRule) for p in plans):
        return end
    # A plain optimizer answers the opposite gradient with the opposite steps.
    grads = lax.stop_gradient(jax.grad(loss)(end))
    there, back = (_steps(problem, end, [sign * g for g in grads]) for sign in (1, -1))
    excess = [jnp.zeros(())]
    for p, a, b in zip(problem.in_own_types(end), there, back, strict=True):
        rounding = 2 * problem.steps * float(jnp.finfo(p.dtype).eps) * abs(p).astype(float)
        excess.append(
            (abs(a + b) - rounding).max(initial=0) - _TOLERANCE * abs(a - b).max(initial=0)
        )
    return require(end, lax.stop_gradient(jnp.stack(excess).max()), 0, _ONE_SIDED)


def _steps(problem: Problem, point: Arrays, grads: Arrays) -> Arrays:
    """The sum of a new optimizer's steps from one point, on a loss with a constant gradient."""

    def linear_loss(params: PyTree, _: Any) -> Array:
        leaves = Layout(params).leaves
        moves = [leaves[i] - p for i, p in zip(problem.moving, point, strict=True)]
        return 1 + vdot([g.conj() for g in grads], moves)

    params = problem.all_params(point)
    probe = Problem(problem.name, linear_loss, problem.tx, params, steps=problem.steps)

    def body(loop: tuple[Carry, Arrays], _: None) -> Any:
        carry, total = loop
        after = lax.stop_gradient(probe.step)(carry, [])[0]
        total = [
            t + (new - old) for t, new, old in zip(total, after.params, carry.params, strict=True)
        ]
        return (after._replace(params=carry.params), total), None

    start = lax.stop_gradient(probe.start)
    return lax.scan(body, (start, [jnp.zeros_like(p) for p in start.params]), length=probe.steps)[
        0
    ][1]
