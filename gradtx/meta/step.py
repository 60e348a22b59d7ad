"""One training step on lists of arrays, and its reverse."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.ad import zeros_like_aval

from gradtx.core.module.base import Module, data, required, static
from gradtx.meta.partial import add, floats, vjp
from gradtx.meta.runtime import require
from gradtx.meta.traced import Traced
from gradtx.numerics import safe_divide
from gradtx.pytrees import PyTree, all_finite, zeros_like

Arrays = list[Any]

NOT_REPEATABLE = (
    "unroll: a derivative replays steps, but loss_fn gets other values from a callback each time. "
    "Pass the data as batches, or make the callback a pure function of the batch."
)


class Carry(NamedTuple):
    """What one step hands to the next."""

    params: Arrays
    state: Arrays
    model_state: Arrays
    index: Any


class Evaluation(NamedTuple):
    """What the loss function tells a step. It is the costly half, so checkpoints hold it."""

    grads: Arrays
    loss: Any
    model_state: Arrays


def blank_evaluation(loss: Traced, carry: Carry) -> Evaluation:
    """Arrays in the types of an evaluation."""
    return Evaluation(carry.params, zeros_like_aval(loss.result_types[0]), carry.model_state)


class Report(NamedTuple):
    """What a step tells the user."""

    loss: Any
    aux: Arrays


class Step(Module):
    loss: Traced = required(data())
    """`(carry, batch) -> (loss, (model_state, aux))`"""
    update: Traced = required(data())
    """`(carry, evaluation, batch) -> carry`"""
    update_reads_loss: bool = required(static())
    update_skips_nans: bool = required(static())
    first_order: bool = static(False)

    def __call__(self, carry: Carry, batch: Arrays) -> tuple[Carry, Report]:
        evaluation, report = self.read(carry, batch)
        return self.update(carry, evaluation, batch), report

    def read(self, carry: Carry, batch: Arrays) -> tuple[Evaluation, Report]:
        (loss, (model_state, aux)), grads = jax.value_and_grad(
            lambda params: self.loss(carry._replace(params=params), batch), has_aux=True
        )(carry.params)
        grads = lax.stop_gradient(grads) if self.first_order else grads
        return Evaluation(grads, loss, model_state), Report(loss, aux)

    def live_part(self, carry: Carry, of_end: Carry, of_reports: Report) -> Carry:
        """The floats that can reach a cotangent. A zero for the others could meet an infinity."""
        live = [c is not None for c in of_end.model_state]
        offset = len(carry.params) + len(carry.state)
        while True:
            read = self.loss.reads((True, (live, [c is not None for c in of_reports.aux])))
            wider = [a or b for a, b in zip(live, read[offset:], strict=False)]
            if wider == live:
                kept = [
                    x if flag else None for x, flag in zip(carry.model_state, live, strict=True)
                ]
                return floats(carry._replace(model_state=kept))
            live = wider

    def reverse(
        self,
        carry: Carry,
        evaluation: Evaluation,
        batch: Arrays,
        wanted: PyTree,
        cotangents: PyTree,
    ) -> tuple[Self, Carry, Arrays]:
        """The cotangents of the part `wanted` of `(self, carry, batch)`."""
        of_carry, of_report = cotangents
        if self.loss.callbacks:
            first, again = lax.stop_gradient((evaluation.loss, self.loss(carry, batch)[0]))
            gap = jnp.where(jnp.isfinite(first), safe_divide(abs(again - first), abs(first)), 0)
            limit = float(jnp.finfo(gap.dtype).eps) ** 0.5
            carry = carry._replace(params=require(carry.params, gap, limit, NOT_REPEATABLE))
        point = self, carry, batch

        def update(arguments: PyTree) -> Carry:
            (step, carry, batch), evaluation = arguments
            return step.update(carry, evaluation, batch)

        loss = evaluation.loss if self.update_reads_loss else None
        grads: Any = None if self.first_order else evaluation.grads
        read = Evaluation(grads, loss, of_carry.model_state)
        direct, of_evaluation = vjp(update, (point, evaluation), (wanted, read), of_carry)
        if self.first_order or self.loss.has_foreign_derivatives:
            through_loss = vjp(
                lambda p: p[0].read(*p[1:]), point, wanted, (of_evaluation, of_report)
            )
        else:
            through_loss = _forward_over_reverse(point, wanted, of_evaluation, of_report)
        if self.update_skips_nans:
            finite = all_finite(evaluation.grads)
            through_loss = jax.tree.map(lambda x: jnp.where(finite, x, 0), through_loss)
        return add(direct, through_loss)


class Run(NamedTuple):
    """Everything that a run can be differentiated by."""

    step: Step
    start: Carry
    batches: Arrays


def _forward_over_reverse(
    point: tuple[Step, Carry, Arrays], wanted: PyTree, of_evaluation: Evaluation, of_report: Report
) -> PyTree:
    """The reverse of `Step.read`, as a forward derivative of the loss's own reverse pass.

    Mixed partial derivatives commute, so the gradients' cotangent can move the params. That stores
    nothing of the backward pass, and needs no second copy of the gradient (Kemaev et al., 2025).
    """
    step, carry, batch = point

    def reverse_pass(params: Arrays, seeds: PyTree) -> PyTree:
        moved = step, carry._replace(params=params), batch
        return vjp(lambda p: p[0].loss(*p[1:]), moved, wanted, seeds)

    of_others = of_evaluation.model_state, of_report.aux
    nothing = zeros_like_aval(step.loss.result_types[0])
    of_loss = add(add(nothing, of_evaluation.loss), of_report.loss)
    seeds = nothing + 1, zeros_like(of_others)
    return jax.jvp(
        reverse_pass, (carry.params, seeds), (of_evaluation.grads, (of_loss, of_others))
    )[1]
