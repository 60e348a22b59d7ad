"""Tuning hyperparameters during one run, with derivatives that are carried forward."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.flatten_util import ravel_pytree

from gradtx.core.module.fields import Range
from gradtx.core.step import apply_gradients
from gradtx.meta.inputs import as_loss, as_optimizer
from gradtx.meta.learned import Learned
from gradtx.meta.partial import fill, floats, only
from gradtx.meta.problem import Problem
from gradtx.meta.step import Arrays
from gradtx.meta.training_step import Carry
from gradtx.meta.unconstrained import Learnable
from gradtx.pytrees import PyTree, all_finite, vdot, where, zeros_like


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
        tx: The optimizer that the run ended with.
        history: Each learned hyperparameter's value at each step, by name, and as `"hyper"`.
        hypergradients: The outer loss's gradient at each step: a tree like `tx`, like `hyper`, or
            like the pair if both are learned.
        tuner: What a later call of `online` needs to go on.
        hyper: Its last value.
        diverged: The number of steps whose gradient was not finite, and so was left out.
    """

    params: PyTree
    state: Any
    losses: Array
    aux: PyTree
    model_state: PyTree
    tx: Any
    history: dict[str, Any]
    hypergradients: Any
    tuner: Tuner
    hyper: PyTree
    diverged: Array


def online(
    loss_fn: Callable[..., Any],
    tx: Any,
    params: PyTree,
    batches: PyTree = None,
    *,
    outer: Any,
    hyper: PyTree = None,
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
        tx: The optimizer. If it comes from `learnable`, it is tuned.
        outer: The optimizer of the hyperparameters.
        outer_loss: `outer_loss(params, batch)`, taken before each step's update. The default is the
            step's own loss, whose batch the params have not yet seen.
        discount: The factor by which a step's effect fades with each later step. At 0 only the last
            step counts, as in hypergradient descent, and at 1 the gradient is exact.
        tuner: An earlier result's `tuner`, to go on from there with its `tx`, `hyper`, params and
            state.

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
    learned = Learned("online", "tune", tx, hyper, outer_loss)
    try:
        Range(at_least=0, at_most=1).check(discount)
    except ValueError as error:
        raise ValueError(f"online: discount {error}") from None
    outer = as_optimizer(outer, "online: outer")
    arguments = batches, steps, state, key, has_aux, model_state
    problem = Problem("online", loss_fn, tx, params, *arguments, hyper=learned.hyper)
    numbers, as_tree = ravel_pytree(learned.tree)

    def parts(numbers: Array) -> tuple[Any, PyTree]:
        return learned.parts(as_tree(numbers))

    def values(numbers: Array) -> dict[str, Any]:
        tx, hyper = parts(numbers)
        own = tx.values if isinstance(tx, Learnable) else {}
        return own if hyper is None else own | {"hyper": hyper}

    def directions(numbers: Array) -> Array:
        return jnp.eye(len(numbers), dtype=numbers.dtype) + jnp.zeros_like(numbers)

    if tuner is None:

        def of_start(direction: Array) -> Carry:
            return jax.jvp(
                lambda x: floats(problem.start_with(parts(x)[0])), (numbers,), (direction,)
            )[1]

        tuner = Tuner(outer.init(learned.tree), jax.vmap(of_start)(directions(numbers)))

    def objective(carry: Carry, batch: Arrays) -> Array:
        if outer_loss is None:
            return problem.step.function(carry, batch)[0]
        value = outer_loss(problem.all_params(carry), problem.batch_tree(batch))
        return as_loss(value, "online: outer_loss")

    def advance(loop: tuple[Carry, Array, Tuner], batch: Arrays) -> Any:
        carry, numbers, (outer_state, influence) = loop

        def step(moving: Carry, numbers: Array) -> Any:
            after, report = problem.step_with(*parts(numbers))(fill(moving, carry), batch)
            return floats(after), (after, report)

        def along(influence: Carry, direction: Array) -> Any:
            faded = jax.tree.map(lambda x: (discount * x).astype(x.dtype), influence)
            return jax.jvp(step, (floats(carry), numbers), (faded, direction), has_aux=True)[1:]

        read = floats(carry)._replace(state=None)
        slope = jax.grad(lambda part: objective(fill(part, carry), batch))(read)
        uphill = jax.tree.map(jnp.conj, slope)
        gradient = jax.vmap(lambda lane: vdot(uphill, only(lane, read)))(influence)
        # Derivatives that have overflowed stay so, unless they start again.
        is_finite = all_finite(gradient)
        influence = where(is_finite, influence, zeros_like(influence))
        influence, (carry, report) = jax.vmap(along, out_axes=(0, None))(
            influence, directions(numbers)
        )

        gradient = as_tree(gradient.astype(numbers.dtype))
        tuned, new_state = apply_gradients(outer, gradient, outer_state, as_tree(numbers))
        new, outer_state = lax.cond(
            is_finite, lambda: (ravel_pytree(tuned)[0], new_state), lambda: (numbers, outer_state)
        )
        loop = carry, new, Tuner(outer_state, influence)
        return loop, (report, values(numbers), gradient, ~is_finite)

    loop: Any = problem.start, *jax.tree.map(problem.per_device, (numbers, tuner))
    (end, numbers, tuner), (reports, history, gradients, left_out) = lax.scan(
        advance, loop, problem.data, problem.steps
    )
    tx, hyper = parts(numbers)
    return Tuned(
        *problem.result(end, reports), tx, history, gradients, tuner, hyper, left_out.sum()
    )
