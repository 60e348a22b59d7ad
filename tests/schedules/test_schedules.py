import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gradtx
from tests.support import SCHEDULES, assert_close, central_differences

CYCLE = {"init_value": 0.1, "peak_value": 0.9, "warmup_steps": 2.25, "decay_steps": 7.5}
CASES = [
    ("constant_schedule", (0.3,)),
    ("linear_schedule", (0.2, 0.9, 10.5, 2.25)),
    ("linear_schedule", (0.9, 0.2, 10.5, -3)),
    ("linear_schedule", (0.9, 0.2, -4)),
    ("cosine_decay_schedule", (0.5, 12.5)),
    ("cosine_decay_schedule", (0.5, 12.5, 0.1, 0.3)),
    ("exponential_decay", (0.5, 3.5, 0.7, 2.25)),
    ("exponential_decay", (0.5, 3.3, 0.7, 2.25, True, 0.2)),
    ("exponential_decay", (0.5, 3.5, 1.7, 0.25, False, 2.0)),
    ("warmup_constant_schedule", (0.1, 0.5, 4.5)),
    ("warmup_cosine_decay_schedule", (0.0, 0.5, 4.5, 15.5, 0.1, 2.0)),
    ("warmup_exponential_decay_schedule", (0.0, 0.5, 4.5, 3.0, 0.6, 1.25, False, 0.1)),
    ("polynomial_schedule", (0.9, 0.2, 2.5, 10.5, 2.25)),
    ("piecewise_constant_schedule", (0.5, {9.5: 0.25, 3.5: 3.0})),
    ("piecewise_interpolate_schedule", ("linear", 0.5, {9.5: 0.25, 3.5: 3.0})),
    ("piecewise_interpolate_schedule", ("cosine", 0.5, {9.5: 0.25, 3.5: 3.0})),
    ("sgdr_schedule", ([CYCLE, CYCLE | {"peak_value": 0.3}],)),
]
# Their knots are whole numbers, and so corners.
ONE_CYCLE = [
    ("linear_onecycle_schedule", (17, 0.5)),
    ("linear_onecycle_schedule", (10, 0.5, 0.2, 0.7, 5.0, 10.0)),
    ("cosine_onecycle_schedule", (10, 0.5)),
]
STEPS = np.arange(20.0)


def joined(lib):
    pieces = [lib.linear_schedule(0.0, 1.0, 5.5), lambda n: 1 / n, lib.constant_schedule(0.1)]
    return lib.join_schedules(pieces, [3.5, 9.5])


def both(lib):
    return [getattr(lib, name)(*args) for name, args in CASES] + [joined(lib)]


every_schedule = pytest.mark.parametrize("index", range(len(CASES) + 1))


def test_every_schedule_has_a_case():
    others = {"join_schedules", *(schedule.name for schedule, _ in OURS_ALONE)}
    assert {name for name, _ in CASES + ONE_CYCLE} == SCHEDULES - others


@pytest.mark.exhaustive
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("name", "args"), ONE_CYCLE)
def test_one_cycle_matches_optax_and_takes_traced_numbers(name, args):
    def rates(lib, *args):
        return jax.vmap(getattr(lib, name)(*args))(STEPS)

    expected = rates(optax, *args)
    assert_close(rates(gradtx, *args), expected, rtol=1e-9)
    by_peak = jax.jit(jax.jacfwd(lambda *args: rates(gradtx, *args), 1))(*args)
    assert_close(by_peak, expected / args[1], rtol=1e-9)


_DONE = np.clip((STEPS - 7.75) / 8.5, 0, 1)
_FALLS = {"linear": _DONE, "cosine": (1 - np.cos(np.pi * _DONE)) / 2, "sqrt": np.sqrt(_DONE)}
OURS_ALONE = [
    *(
        (gradtx.warmup_stable_decay_schedule(0.25, 1, 2.5, 5.25, 8.5, 0.2, kind), 1 - 0.8 * fall)
        for kind, fall in _FALLS.items()
    ),
    (gradtx.warmup_inverse_sqrt_schedule(0.25, 1, 2.5), np.sqrt(2.5 / np.maximum(STEPS, 1))),
    (gradtx.warmup_inverse_sqrt_schedule(0.25, 1, 2.5, 9), np.sqrt(9 / (STEPS + 6.5))),
]


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("schedule", "after_warmup"), OURS_ALONE)
def test_those_that_optax_lacks_match_their_formulas(schedule, after_warmup):
    assert_close(schedule(STEPS), np.where(STEPS < 2.5, 0.25 + 0.3 * STEPS, after_warmup), 1e-12)
    total = jax.jit(lambda s: jnp.sum(jnp.cos(STEPS) * s(STEPS)))
    assert_close(jax.grad(total)(schedule), central_differences(total, schedule), 1e-6, 1e-8)


@pytest.mark.usefixtures("x64")
@every_schedule
def test_matches_optax(index):
    ours, theirs = both(gradtx)[index], both(optax)[index]
    assert_close(jax.vmap(ours)(STEPS), jax.vmap(theirs)(STEPS), rtol=1e-9, atol=1e-15)


@pytest.mark.usefixtures("x64")
@every_schedule
@pytest.mark.exhaustive
def test_is_differentiable_by_every_peak_length_and_knot(index):
    schedule = both(gradtx)[index]
    total = jax.jit(lambda s: jnp.sum(jnp.cos(STEPS) * jax.vmap(s)(STEPS)))
    # The step at a begin of 0 is a corner.
    schedule = jax.tree.map(lambda x: x or 0.125, schedule)
    assert_close(jax.grad(total)(schedule), central_differences(total, schedule), 1e-6, 1e-8)


def test_can_be_built_from_traced_numbers():
    def rate(peak, warmup, length):
        return gradtx.warmup_cosine_decay_schedule(0, peak, warmup, length)(4)

    rates = jax.jit(jax.vmap(rate))(
        jnp.array([1.0, 2, 3]), jnp.array([8, 0, 4]), jnp.array([9, 8, 4])
    )
    assert_close(rates, np.array([0.5, 1.0, 0.0]), atol=1e-7)


def test_a_staircase_drops_on_time_under_jit():
    assert jax.jit(lambda n: gradtx.exponential_decay(1.0, 41, 0.5, staircase=True)(n))(41) == 0.5


@pytest.mark.exhaustive
def test_no_warmup_starts_at_the_peak():
    for schedule in (
        gradtx.linear_schedule(0, 1, 0),
        gradtx.warmup_constant_schedule(0, 1, 0),
        gradtx.warmup_cosine_decay_schedule(0, 1, 0, 10),
        gradtx.warmup_exponential_decay_schedule(0, 1, 0, 10, 0.5),
    ):
        assert schedule(0) == 1
        assert np.isfinite(jax.tree.leaves(jax.grad(lambda s: s(3))(schedule))).all()
    assert gradtx.linear_schedule(0, 1, 0, 2)(np.arange(4)).tolist() == [0, 0, 1, 1]


def test_a_warmup_as_long_as_the_run_ramps_and_then_ends():
    schedule = gradtx.warmup_cosine_decay_schedule(0, 1, 4, 4, end_value=0.125)
    assert schedule(np.arange(6)).tolist() == [0, 0.25, 0.5, 0.75, 0.125, 0.125]


def test_small_values_keep_their_digits():
    assert_close(gradtx.linear_schedule(1e-8, 1, 10)(0), 1e-8)
    assert_close(gradtx.linear_schedule(1, 1e-8, 10)(10), 1e-8)
    assert_close(gradtx.warmup_cosine_decay_schedule(0, 1, 10**6, 10**7)(1), 1e-6)
    assert_close(gradtx.cosine_decay_schedule(1, 10**6)(10**6 - 1), np.sin(np.pi / 2e6) ** 2)


def test_a_decay_that_is_turned_off_or_bounded_stays_finite():
    assert gradtx.exponential_decay(0.5, 0, 0.1)(7) == gradtx.exponential_decay(0.5, 3, 0)(7) == 0.5
    slopes = jax.grad(lambda s: s(10**6))(gradtx.exponential_decay(1, 1, 2, end_value=8))
    assert jax.tree.leaves(slopes) == [0, 0, 0, 0, 1]


@given(st.floats(0, 1e3), st.floats(0, 1e3), st.integers(0, 10**6), st.integers(0, 2**31 - 1))
def test_a_line_stays_between_its_ends(first, last, length, count):
    value = gradtx.linear_schedule(first, last, length)(count)
    assert np.float32(min(first, last)) - 1e-30 <= value <= np.float32(max(first, last))


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: gradtx.linear_schedule(0, float("nan"), 3), "end_value must be finite"),
        (lambda: gradtx.cosine_decay_schedule(1, -3), "decay_steps must be finite, at least 0"),
        (lambda: gradtx.join_schedules([jnp.cos], [1]), "one more schedule than boundaries"),
        (lambda: gradtx.join_schedules([jnp.cos] * 3, [2, 1]), "must not decrease"),
        (lambda: gradtx.join_schedules([0.1], []), "must be a function of the step count"),
        (lambda: gradtx.piecewise_constant_schedule(1.0, [10, 20]), "must map steps to scales"),
        (lambda: gradtx.linear_onecycle_schedule(10, 1.0, 0.9), "pct_start must not exceed"),
    ],
)
def test_bad_arguments(build, complaint):
    with pytest.raises(ValueError, match=complaint):
        build()


def test_a_joined_function_gets_an_integer_count():
    table = jnp.array([5.0, 6.0])
    schedule = gradtx.join_schedules([lambda n: table[n]] * 2, [2])
    assert jax.jit(lambda s: s(jnp.arange(4)))(schedule).tolist() == [5, 6, 5, 6]


def test_a_run_that_is_shorter_than_its_warmup_is_refused():
    with pytest.raises(ValueError, match="decay_steps must be at least warmup_steps"):
        gradtx.warmup_cosine_decay_schedule(0, 1, 100, 50)
