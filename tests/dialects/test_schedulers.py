"""torch's rate schedulers, against its recorded rates."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx.dialects import torch
from gradtx.dialects.torch import lr_scheduler
from tests.support import assert_close, reference_cases

pytestmark = pytest.mark.usefixtures("x64")

CASES = reference_cases("torch_schedulers")
STEPS = np.arange(30)


def snake_case(name):
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=LR)(?=O)", "_", name).lower()


def test_every_scheduler_has_a_case():
    assert {snake_case(c["scheduler"]) for c in CASES} == set(lr_scheduler.__all__) - {"per_epoch"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["scheduler"])
def test_rates(case):
    factory, options = getattr(lr_scheduler, snake_case(case["scheduler"])), case["kwargs"]
    if "values" in case:
        tx, rates = factory(**options), []
        state = tx.init(0.0)
        for value in case["values"]:
            rate, state = tx.update(0.1, state, value=value)
            rates.append(rate)
        # torch ignores a change of less than 1e-8.
        assert_close(np.array(rates), np.array(case["expected"]), rtol=1e-12, atol=1e-8)
        return
    first = [] if "max_lr" in options else [0.1]
    if factory is lr_scheduler.sequential_lr:
        first = [[lr_scheduler.linear_lr(0.1), lr_scheduler.exponential_lr(0.1, 0.9)]]
    schedule = factory(*first, **options)
    rates = jax.jit(lambda schedule: jax.vmap(schedule)(STEPS))(schedule)
    assert_close(rates, np.array(case["expected"]), rtol=1e-9, atol=1e-15)
    assert_close(schedule(STEPS), rates, rtol=1e-12, atol=1e-15)
    slopes = jax.grad(lambda schedule: schedule(STEPS).sum())(schedule)
    assert all(map(jnp.isfinite, jax.tree.leaves(slopes)))


@pytest.mark.parametrize(
    "case", [case for case in CASES if "momentum" in case], ids=lambda case: case["scheduler"]
)
def test_momentum_cycles(case):
    rate = getattr(lr_scheduler, snake_case(case["scheduler"]))(**case["kwargs"])
    assert_close(rate.momentum()(STEPS), np.array(case["momentum"]), rtol=1e-12)


def test_one_cycle_stays_at_its_last_rate():
    assert_close(lr_scheduler.one_cycle_lr(1.0, 10)(np.array([9, 10, 99])), np.full(3, 4e-6), 1e-12)


def test_learning_a_scheduler_learns_its_rate():
    tx = gradtx.meta.learnable(torch.sgd(lr_scheduler.one_cycle_lr(0.5, 10)), "lr")
    assert_close(tx.free, {"lr": [np.log(0.5)]})


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda s: s.one_cycle_lr([0.1, 0.2], 10), "one_cycle_lr: max_lr .* for each group"),
        (lambda s: s.cyclic_lr([0.1], 0.2), "cyclic_lr: base_lr .* for each group"),
        (lambda s: s.linear_lr({"a": 0.1}), "linear_lr: lr .* for each group"),
        (lambda s: s.step_lr(torch.sgd(), 3), "step_lr takes no optimizer"),
        (lambda s: s.one_cycle_lr(torch.sgd(), max_lr=1), "one_cycle_lr takes no optimizer"),
        (lambda s: s.step_lr(0.1, 3, last_epoch=5), "'last_epoch'. A schedule reads the count"),
        (lambda s: s.step_lr(0.1, 0), "step_lr: step_size must be finite, at least 1"),
        (lambda s: s.multi_step_lr(0.1, 5), "milestones must be a list of steps"),
        (lambda s: s.one_cycle_lr(0.1, epochs=3), "total_steps is needed, or epochs and steps_per"),
        (lambda s: s.one_cycle_lr(0.1, 9, pct_start=30), "one_cycle_lr: pct_start .* at most 1"),
        (lambda s: s.one_cycle_lr(0.1, 9, cycle_momentum=True), r"Pass schedule.momentum\(\)"),
        (lambda s: s.cyclic_lr(0.1, 0.2, cycle_momentum=True), r"Pass schedule.momentum\(\)"),
        (lambda s: s.cyclic_lr(0.1, 0.2, max_momentum=0.9), r"Give it to schedule.momentum\(\)"),
        (lambda s: s.reduce_lr_on_plateau(mode="max"), "1 - accuracy"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_call_that_only_torch_takes_is_told_what_to_do(build, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        build(lr_scheduler)


def test_per_epoch():
    schedule = lr_scheduler.per_epoch(lr_scheduler.exponential_lr(1.0, 0.5), 3)
    assert_close(schedule(STEPS), 0.5 ** (STEPS // 3), rtol=1e-12)


@pytest.mark.parametrize(
    ("loss", "rates_in_torch"), [(1.0, [1, 1, 0.5, 0.5, 0.25]), (-1.0, [1, 1, 1, 1, 1])]
)
def test_a_constant_loss_is_a_plateau_only_if_it_is_positive(loss, rates_in_torch):
    tx = lr_scheduler.reduce_lr_on_plateau(factor=0.5, patience=1)
    state, rates = tx.init(1.0), []
    for _ in rates_in_torch:
        rate, state = tx.update(1.0, state, value=loss)
        rates.append(float(rate))
    assert rates == rates_in_torch
