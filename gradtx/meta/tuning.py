"""Tuning an optimizer during one run, with derivatives that are carried forward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from gradtx.core.module.fields import Range
from gradtx.core.step import apply_gradients
from gradtx.meta.inputs import as_loss, as_optimizer
from gradtx.meta.partial import fill, floats, only
from gradtx.meta.problem import Problem
from gradtx.meta.step import Arrays, Carry
from gradtx.meta.unconstrained import Learnable
from gradtx.pytrees import PyTree, vdot


class Tuner(NamedTuple):
    """What `online` carries from step to step, besides the run itself."""

    outer_state: Any
    influence: Carry
    """The derivatives of the params and the state by each learned number, on axis 0."""


class Tuned(NamedTuple):
    """The end of a run of `online`.

    Args:
        params: The trained params.
        state: The optimizer's state.
        losses: Each step's loss, before its update.
        aux: With `has_aux`, what the loss returned besides, stacked along the steps.
        model_state: The last value of the model's own state.
        tx: The `Learnable` that the run ended with.
        history: Each learned hyperparameter's value at each step.
        hypergradients: The gradients that `outer` was given at each step.
        tuner: What a later call of `online` needs to go on.
    """

    params: PyTree
    state: Any
    losses: Array
    aux: PyTree
    model_state: PyTree
    tx: Learnable
    history: dict[str, Any]
    """The learned hyperparameters' values at each step."""
    hypergradients: Learnable
    """The outer loss's gradient by `tx` at each step."""
    tuner: Tuner


def online(
    loss_fn: Callable[..., Any],
    tx: Learnable,
    params: PyTree,
    batches: PyTree = None,
    *,
    outer: Any,
    outer_loss: Callable[[PyTree, PyTree], Array] | None = None,
    discount: Any = 0.9,
    tuner: Tuner | None = None,
    steps: int | None = None,
    state: Any = None,
    key: Array | None = None,
    has_aux: bool = False,
    model_state: PyTree = None,
) -> Tuned:
    """Trains like `unroll`, while a second optimizer tunes the hyperparameters at every step.

    The gradient is carried in forward mode, so memory does not grow with the steps. Each learned
    number costs a copy of the params and the state, and about two gradients a step.

    Args:
        tx: The result of `learnable`.
        outer: The optimizer of the hyperparameters.
        outer_loss: `outer_loss(params, batch)`, taken before each step's update. The default is the
            step's own loss, whose batch the params have not yet seen.
        discount: The factor by which a step's effect fades with each later step. At 0 only the last
            step counts, as in hypergradient descent, and at 1 the gradient is exact.
        tuner: An earlier result's `tuner`, to go on from there with its `tx`, params and state.

    Returns:
        A `Tuned`.

    Examples:
        >>> tx = gradtx.meta.learnable(gradtx.sgd(1e-4), "learning_rate")
        >>> outer = gradtx.adam(0.1)
        >>> result = gradtx.meta.online(lambda p, _: p**2, tx, 1.0, steps=90, outer=outer)
        >>> bool(result.tx.values["learning_rate"] > 0.01)
        True

    References:
        Franceschi et al., 2017, https://arxiv.org/abs/1703.01785
    """
    if not isinstance(tx, Learnable):
        raise TypeError('online: say what to tune, as in meta.learnable(tx, "learning_rate").')
    try:
        Range(at_least=0, at_most=1).check(discount)
    except ValueError as error:
        raise ValueError(f"online: discount {error}") from None
    outer = as_optimizer(outer, "online: outer")
    problem = Problem(
        "online", loss_fn, tx, params, batches, steps, state, key, has_aux, model_state
    )
    numbers, as_tx = ravel_pytree(tx)

    def directions(numbers: Array) -> Array:
        return jnp.eye(len(numbers), dtype=numbers.dtype) + jnp.zeros_like(numbers)

    if tuner is None:

        def of_start(direction: Array) -> Carry:
            return jax.jvp(
                lambda x: floats(problem.start_with(as_tx(x))), (numbers,), (direction,)
            )[1]

        tuner = Tuner(outer.init(tx), jax.vmap(of_start)(directions(numbers)))

    def objective(carry: Carry, batch: Arrays) -> Array:
        if outer_loss is None:
            return problem.step.loss(carry, batch)[0]
        value = outer_loss(problem.all_params(carry.params), problem.batch_tree(batch))
        return as_loss(value, "online: outer_loss")

    def advance(loop: tuple[Carry, Array, Tuner], batch: Arrays) -> Any:
        carry, numbers, (outer_state, influence) = loop

        def step(moving: Carry, numbers: Array) -> Any:
            after, report = problem.step_with(as_tx(numbers))(fill(moving, carry), batch)
            return floats(after), (after, report)

        def along(influence: Carry, direction: Array) -> Any:
            faded = jax.tree.map(lambda x: (discount * x).astype(x.dtype), influence)
            return jax.jvp(step, (floats(carry), numbers), (faded, direction), has_aux=True)[1:]

        read = floats(carry)._replace(state=None)
        slope = jax.grad(lambda part: objective(fill(part, carry), batch))(read)
        uphill = jax.tree.map(jnp.conj, slope)
        gradient = jax.vmap(lambda lane: vdot(uphill, only(lane, read)))(influence)
        influence, (carry, report) = jax.vmap(along, out_axes=(0, None))(
            influence, directions(numbers)
        )

        now, gradient = as_tx(numbers), as_tx(gradient.astype(numbers.dtype))
        tuned, outer_state = apply_gradients(outer, gradient, outer_state, now)
        numbers = ravel_pytree(tuned)[0]
        return (carry, numbers, Tuner(outer_state, influence)), (report, now.values, gradient)

    loop: Any = problem.start, *jax.tree.map(problem.per_device, (numbers, tuner))
    (end, numbers, tuner), (reports, history, gradients) = lax.scan(
        advance, loop, problem.data, problem.steps
    )
    return Tuned(*problem.result(end, reports), as_tx(numbers), history, gradients, tuner)
