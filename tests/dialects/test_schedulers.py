"""torch's rate schedulers, against its recorded rates."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradtx.dialects.torch import lr_scheduler
from tests.support import assert_close, reference_cases

pytestmark = pytest.mark.usefixtures("x64")

CASES = reference_cases("torch_schedulers")
STEPS = np.arange(30)


def snake_case(name):
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=LR)(?=O)", "_", name).lower()


def test_every_scheduler_has_a_case():
    assert {snake_case(c["scheduler"]) for c in CASES} == set(lr_scheduler.__all__) - {"per_epoch"}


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


def test_the_documented_momentum_cycle_is_torchs():
    (expected,) = (case["momentum"] for case in CASES if "momentum" in case)
    cycle = lr_scheduler.one_cycle_lr(0.85, 30, div_factor=0.85 / 0.95, final_div_factor=1)
    assert_close(cycle(STEPS), np.array(expected), rtol=1e-12)


def test_per_epoch():
    schedule = lr_scheduler.per_epoch(lr_scheduler.exponential_lr(1.0, 0.5), 3)
    assert_close(schedule(STEPS), 0.5 ** (STEPS // 3), rtol=1e-12)
