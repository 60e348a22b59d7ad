"""One training step on lists of arrays, and its reverse."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters.ad import zeros_like_aval

from gradtx.core.module.base import data, required, static
from gradtx.meta.partial import add, fill, floats, only, vjp
from gradtx.meta.step import Arrays, Run, Step, require_repeated
from gradtx.meta.traced import Traced
from gradtx.pytrees import PyTree, all_finite, zeros_like


class Carry(NamedTuple):
    """What one step hands to the next."""

    params: Arrays
    state: Arrays
    model_state: Arrays
    index: Any


class Evaluation(NamedTuple):
    """What the loss function tells a step."""

    grads: Arrays
    loss: Any
    model_state: Arrays


class Report(NamedTuple):
    """What a step tells the user."""

    loss: Any
    aux: Arrays


def blank_evaluation(loss: Traced, gradient: Traced | None, carry: Carry) -> Evaluation:
    grads = carry.params if gradient is None else list(map(zeros_like_aval, gradient.result_types))
    return Evaluation(grads, zeros_like_aval(loss.result_types[0]), carry.model_state)


class TrainingStep(Step):
    """Its `function` is `(carry, batch) -> (loss, (model_state, aux))`."""

    gradient: Traced | None = required(data())
    """`(carry, batch) -> grads`, if they are not the loss's."""
    optimizer: Traced = required(data())
    """`(carry, evaluation, batch) -> carry`"""
    optimizer_reads_loss: bool = required(static())
    optimizer_skips_nans: bool = required(static())
    first_order: bool = static(False)

    passes_kept = 3

    def forward(self, carry: Carry, batch: Arrays) -> tuple[Carry, Evaluation, Report]:
        evaluation, report = self.read(carry, batch)
        return self.optimizer(carry, evaluation, batch), evaluation, report

    def update(self, carry: Carry, evaluation: Evaluation, batch: Arrays) -> Carry:
        return self.optimizer(carry, evaluation, batch)

    def evaluate(self, carry: Carry, batch: Arrays) -> Evaluation:
        return self.read(carry, batch)[0]

    def blank_evaluation(self, carry: Carry) -> Evaluation:
        return blank_evaluation(self.function, self.gradient, carry)

    def trained_part(self, carry: Carry) -> Arrays:
        return carry.params

    def read(self, carry: Carry, batch: Arrays) -> tuple[Evaluation, Report]:
        def at(params: Arrays) -> Any:
            return self.function(carry._replace(params=params), batch)

        if self.gradient is None:
            (loss, (model_state, aux)), grads = jax.value_and_grad(at, has_aux=True)(carry.params)
        else:
            (loss, (model_state, aux)), grads = at(carry.params), self.gradient(carry, batch)
        grads = lax.stop_gradient(grads) if self.first_order else grads
        return Evaluation(grads, loss, model_state), Report(loss, aux)

    def backward_pass(self, carry: Carry, batch: Arrays, wanted: Run) -> Any:
        def loss(params: Arrays, part: PyTree) -> Any:
            step, its_batch = fill(part, (self, batch))
            return step.function(carry._replace(params=params), its_batch)[0]

        return jax.vjp(loss, carry.params, only((self, batch), (wanted.step, wanted.batches)))[1]

    def live_part(self, run: Run, wanted: Run, cotangents: tuple[Carry, Report]) -> Carry:
        carry, (of_end, of_reports) = run.start, cotangents
        live = [c is not None for c in of_end.model_state]
        offset = len(carry.params) + len(carry.state)
        if self.gradient is not None:
            read = self.gradient.reads([True] * len(carry.params))
            live = [a or b for a, b in zip(live, read[offset:], strict=False)]
        while True:
            read = self.function.reads((True, (live, [c is not None for c in of_reports.aux])))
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
        of_carry, of_report = cotangents
        if self.function.callbacks:
            again = self.function(carry, batch)[0]
            carry = carry._replace(params=require_repeated(carry.params, evaluation.loss, again))
        point = self, carry, batch

        def update(arguments: PyTree) -> Carry:
            (step, carry, batch), evaluation = arguments
            return step.optimizer(carry, evaluation, batch)

        loss = evaluation.loss if self.optimizer_reads_loss else None
        grads: Any = None if self.first_order else evaluation.grads
        read = Evaluation(grads, loss, of_carry.model_state)
        direct, of_evaluation = vjp(update, (point, evaluation), (wanted, read), of_carry)
        is_symmetric = self.gradient is None and not self.function.has_foreign_derivatives
        if is_symmetric and not self.first_order:
            through_loss = _forward_over_reverse(point, wanted, of_evaluation, of_report)
        else:
            through_loss = vjp(
                lambda p: p[0].read(*p[1:]), point, wanted, (of_evaluation, of_report)
            )
        if self.optimizer_skips_nans:
            finite = all_finite(evaluation.grads)
            through_loss = jax.tree.map(lambda x: jnp.where(finite, x, 0), through_loss)
        return add(direct, through_loss)


def _forward_over_reverse(
    point: tuple[TrainingStep, Carry, Arrays],
    wanted: PyTree,
    of_evaluation: Evaluation,
    of_report: Report,
) -> PyTree:
    """The reverse of `read`, as a forward derivative of the loss's own reverse pass.

    Mixed partial derivatives commute, so the gradients' cotangent can move the params. That stores
    nothing of the backward pass, and needs no second copy of the gradient (Kemaev et al., 2025).
    """
    step, carry, batch = point

    def reverse_pass(params: Arrays, seeds: PyTree) -> PyTree:
        moved = step, carry._replace(params=params), batch
        return vjp(lambda p: p[0].function(*p[1:]), moved, wanted, seeds)

    of_others = of_evaluation.model_state, of_report.aux
    nothing = zeros_like_aval(step.function.result_types[0])
    of_loss = add(add(nothing, of_evaluation.loss), of_report.loss)
    seeds = nothing + 1, zeros_like(of_others)
    return jax.jvp(
        reverse_pass, (carry.params, seeds), (of_evaluation.grads, (of_loss, of_others))
    )[1]
