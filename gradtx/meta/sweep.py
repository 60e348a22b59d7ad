"""A run of many steps whose reverse pass follows a checkpoint plan."""

import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, partial_eval

from gradtx.meta.adjoint import Adjoint, as_adjoint
from gradtx.meta.inputs import as_integer
from gradtx.meta.memory import count_slots, estimate_footprint
from gradtx.meta.partial import add, fill, only, vjp
from gradtx.meta.plan import make_plan
from gradtx.meta.programs import compiled_once
from gradtx.meta.pullback import with_plain_reverse, with_pullback
from gradtx.meta.step import NOT_REPEATABLE, Run
from gradtx.meta.traced import Traced
from gradtx.numerics import refuse_derivatives
from gradtx.pytrees import PyTree, zeros_like

Checkpoint = tuple[Any, Any]
End = tuple[Any, Any]
"""The last carry, and the stacked reports."""


def differentiable_scan(
    name: str,
    run: Run,
    steps: int,
    truncate: Any,
    budget: Any,
    adjoint_decay: Any,
    adjoint_clip: Any,
    report_adjoint: Callable[[np.ndarray], Any] | None,
) -> End:
    """The run, with the options that `scan` and `unroll` share."""
    tracked = steps if truncate is None else min(steps, as_integer(truncate, f"{name}: truncate"))
    if not isinstance(budget, numbers.Real | None):
        raise TypeError(f"{name}: memory_budget must be a number of bytes, got {budget!r}.")
    options = budget, as_adjoint(name, adjoint_decay, adjoint_clip, report_adjoint), report_adjoint
    functions = jax.tree.leaves(run.step, lambda x: isinstance(x, Traced))
    if not all(f.is_repeatable for f in functions):
        run = refuse_derivatives(run, NOT_REPEATABLE)
    if tracked == steps:
        return _checkpointed_scan(run, steps, *options)
    middle, early = untracked_scan(run, steps - tracked)
    rest = Run(run.step, middle, [x[steps - tracked :] for x in run.batches])
    end, late = _checkpointed_scan(rest, tracked, *options)
    return end, jax.tree.map(lambda *parts: jnp.concatenate(parts), early, late)


def plain_scan(steps: int, adjoint: Adjoint, run: Run) -> End:
    """The run as a plain loop. Only a second reverse pass relies on its checkpoint a step."""

    def step(carry: Any, batch: Any) -> End:
        return run.step(adjoint.entering(carry), batch)

    return lax.scan(jax.checkpoint(step, prevent_cse=False), run.start, run.batches, steps)


def untracked_scan(run: Run, steps: int) -> End:
    """The first steps of a run, as constants."""
    return compiled_once(_first_steps, steps)(lax.stop_gradient(run))


def _first_steps(steps: int, run: Run) -> End:
    # It slices no copy of the data.
    return lax.scan(lambda c, n: run.step(c, _at(run.batches, n)), run.start, jnp.arange(steps))


def _checkpointed_scan(
    run: Run, steps: int, budget: Any, adjoint: Adjoint, report: Callable[..., Any] | None
) -> End:
    """`plain_scan`, with a reverse pass that follows a plan."""
    plain = compiled_once(plain_scan, steps, adjoint)
    if not steps or _in_forward_mode(run):
        return plain(run)
    if budget is not None:
        # A budget that cannot be met is an error even where no derivative is taken.
        count_slots(steps, estimate_footprint(run, None), budget)

    def recording(run: Run, wanted: Run) -> tuple[End, Checkpoint]:
        slots = count_slots(steps, estimate_footprint(run, wanted), budget)
        first_pass = compiled_once(_first_pass, steps, slots)
        return with_plain_reverse(first_pass, lambda run: (plain(run), _blank(run, slots)))(run)

    def pullback(run: Run, stack: Checkpoint, wanted: Run, cotangents: PyTree) -> Run:
        def plain_sweep(given: PyTree) -> tuple[Run, Any]:
            run, _, cotangents = given
            norms = jnp.zeros(steps, jnp.float32) if adjoint.is_reported else None
            return vjp(plain, run, wanted, cotangents), norms

        sweep = compiled_once(_sweep, steps, adjoint, jax.tree.structure(wanted))
        pulled, norms = with_plain_reverse(sweep, plain_sweep)((run, stack, cotangents))
        if report is not None:
            jax.debug.callback(lambda norms: report(np.array(norms)), lax.stop_gradient(norms))
        return pulled

    return with_pullback(plain, recording, pullback)(run)


def _in_forward_mode(run: Run) -> bool:
    """Whether `jax.jvp` is what sees the run first. It then needs no pass that records."""
    traced = [x for x in jax.tree.leaves(run) if isinstance(x, jax.core.Tracer)]
    kinds = {type(x) for x in traced} - {partial_eval.DynamicJaxprTracer}
    return kinds == {ad.JVPTracer}


def _at(tree: PyTree, index: Array) -> PyTree:
    return jax.tree.map(lambda x: lax.dynamic_index_in_dim(x, index, keepdims=False), tree)


def _store(stack: Checkpoint, slot: Array, checkpoint: Checkpoint) -> Checkpoint:
    return jax.tree.map(
        lambda many, one: lax.dynamic_update_index_in_dim(many, one, slot, 0), stack, checkpoint
    )


def _blank(run: Run, slots: int) -> Checkpoint:
    one = lax.stop_gradient((run.start, run.step.blank_evaluation(run.start)))
    return jax.tree.map(lambda x: lax.broadcast(x, (slots,)), one)


def _first_pass(steps: int, slots: int, run: Run) -> tuple[End, Checkpoint]:
    def advance(loop: tuple[Any, Checkpoint], given: PyTree) -> Any:
        (carry, stack), (slot, batch) = loop, given
        after, evaluation, report = run.step.forward(carry, batch)
        return (after, _store(stack, slot, (carry, evaluation))), report

    given = make_plan(steps, slots).first_pass, run.batches
    (carry, stack), reports = lax.scan(advance, (run.start, _blank(run, slots)), given)
    return (carry, reports), stack


def _sweep(steps: int, adjoint: Adjoint, wanted_shape: Any, given: PyTree) -> tuple[Run, Any]:
    """The cotangents of the wanted part of the run, and the adjoint's norms to report."""
    run, stack, (of_end, of_reports) = given
    step, batches = run.step, run.batches
    wanted = wanted_shape.unflatten([True] * wanted_shape.num_leaves)
    plan = make_plan(steps, max(map(len, jax.tree.leaves(stack)), default=steps))
    live = step.live_part(run, wanted, (of_end, of_reports))
    wanted_of_step = wanted.step, live, wanted.batches

    def replay(index: Array, checkpoint: Checkpoint) -> Checkpoint:
        carry = step.update(*checkpoint, _at(batches, index))
        return carry, step.evaluate(carry, _at(batches, index + 1))

    def move(number: Array, stack: Checkpoint) -> Checkpoint:
        slot, start, stop = _at(plan.moves, number)
        return _store(stack, slot + 1, lax.fori_loop(start, stop, replay, _at(stack, slot)))

    def reverse(loop: tuple[Any, Any, Checkpoint], given: PyTree) -> Any:
        (total, of_carry, stack), ((first, last, slot), batch, of_report) = loop, given
        if len(plan.moves):
            stack = lax.fori_loop(first, last, move, stack)
        of_step, of_carry, of_batch, norm = adjoint.reverse(
            step, _at(stack, slot), batch, wanted_of_step, (of_carry, of_report)
        )
        norm = norm.astype(jnp.float32) if norm is not None and adjoint.is_reported else None
        return (add(total, of_step), of_carry, stack), (of_batch, norm)

    of_end = fill(only(of_end, live), zeros_like(live))
    loop = zeros_like(only(step, wanted.step)), of_end, stack
    given = plan.reversals, batches, of_reports
    (of_step, of_start, _), (of_batches, norms) = lax.scan(reverse, loop, given, reverse=True)
    of_start = fill(only(of_start, wanted.start), zeros_like(only(run.start, wanted.start)))
    return Run(of_step, of_start, of_batches), norms
