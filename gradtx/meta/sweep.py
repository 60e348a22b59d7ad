"""A run of many steps whose reverse pass follows a checkpoint plan."""

from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import ad, partial_eval

from gradtx.meta.memory import count_slots, estimate_footprint
from gradtx.meta.partial import add, fill, only, vjp
from gradtx.meta.plan import Plan, make_plan
from gradtx.meta.pullback import with_pullback
from gradtx.meta.step import Carry, Evaluation, Report, Run, Step, blank_evaluation
from gradtx.pytrees import PyTree, zeros_like

Checkpoint = tuple[Carry, Evaluation]


def plain_scan(run: Run, steps: int) -> tuple[Carry, Report]:
    """The run as a plain loop. Only a second reverse pass relies on its checkpoint a step."""
    step = jax.checkpoint(lambda *args: run.step(*args), prevent_cse=False)
    return lax.scan(step, run.start, run.batches, steps)


def untracked_scan(run: Run, steps: int) -> tuple[Carry, Report]:
    """The first steps of a run, as constants. It slices no copy of their data."""
    step, start, batches = lax.stop_gradient(run)
    return lax.scan(lambda carry, _: step(carry, _at(batches, carry.index)), start, length=steps)


def checkpointed_scan(run: Run, steps: int, budget: float | None) -> tuple[Carry, Report]:
    """`plain_scan`, with a reverse pass that follows a plan."""
    if not steps or _in_forward_mode(run):
        return plain_scan(run, steps)
    if budget is not None:
        # A budget that cannot be met is an error even where no derivative is taken.
        count_slots(steps, estimate_footprint(run, None), budget)

    def recording(run: Run, wanted: Run) -> tuple[tuple[Carry, Report], Checkpoint]:
        slots = count_slots(steps, estimate_footprint(run, wanted), budget)
        return jax.jit(lambda run: _first_pass(run, make_plan(steps, slots), slots))(run)

    def pullback(run: Run, stack: Checkpoint, wanted: Run, cotangents: PyTree) -> Run:
        slots = len(stack[1].loss)

        @jax.jit
        def sweep(given: PyTree) -> Run:
            run, stack, cotangents = given
            return _sweep(run, stack, cotangents, wanted, make_plan(steps, slots))

        def plain_sweep(given: PyTree) -> Run:
            run, _, cotangents = given
            return vjp(lambda run: plain_scan(run, steps), run, wanted, cotangents)

        # The sweep's loops have no fixed length, so JAX cannot reverse them in their turn.
        reversible = with_pullback(
            sweep,
            lambda given, _: (sweep(given), None),
            lambda given, _, *parts: vjp(plain_sweep, given, *parts),
        )
        return reversible((run, stack, cotangents))

    return with_pullback(lambda run: plain_scan(run, steps), recording, pullback)(run)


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


def _first_pass(run: Run, plan: Plan, slots: int) -> tuple[tuple[Carry, Report], Checkpoint]:
    def advance(loop: tuple[Carry, Checkpoint], given: PyTree) -> Any:
        (carry, stack), (slot, batch) = loop, given
        evaluation, report = run.step.read(carry, batch)
        stack = _store(stack, slot, (carry, evaluation))
        return (run.step.update(carry, evaluation, batch), stack), report

    blank = run.start, blank_evaluation(run.step.loss, run.start)
    stack = jax.tree.map(lambda x: lax.broadcast(x, (slots,)), blank)
    (carry, stack), reports = lax.scan(advance, (run.start, stack), (plan.first_pass, run.batches))
    return (carry, reports), stack


def _sweep(run: Run, stack: Checkpoint, cotangents: PyTree, wanted: Run, plan: Plan) -> Run:
    step, batches = run.step, run.batches
    of_end, of_reports = cotangents
    live = step.live_part(run.start, of_end, of_reports)
    wanted_of_step = wanted.step, live, wanted.batches

    def replay(index: Array, checkpoint: Checkpoint) -> Checkpoint:
        carry = step.update(*checkpoint, _at(batches, index))
        return carry, step.read(carry, _at(batches, index + 1))[0]

    def move(number: Array, stack: Checkpoint) -> Checkpoint:
        slot, start, stop = _at(plan.moves, number)
        return _store(stack, slot + 1, lax.fori_loop(start, stop, replay, _at(stack, slot)))

    def reverse(loop: tuple[Step, Carry, Checkpoint], given: PyTree) -> Any:
        (total, of_carry, stack), ((first, last, slot), batch, of_report) = loop, given
        if len(plan.moves):
            stack = lax.fori_loop(first, last, move, stack)
        carry, evaluation = _at(stack, slot)
        of_step, of_carry, of_batch = step.reverse(
            carry, evaluation, batch, wanted_of_step, (of_carry, of_report)
        )
        return (add(total, of_step), of_carry, stack), of_batch

    loop = zeros_like(only(step, wanted.step)), fill(of_end, zeros_like(live)), stack
    given = plan.reversals, batches, of_reports
    (of_step, of_start, _), of_batches = lax.scan(reverse, loop, given, reverse=True)
    return Run(of_step, only(of_start, wanted.start), of_batches)
