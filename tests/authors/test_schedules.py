"""Every schedule gives torch's rates, or those of its formula."""

import jax
import numpy as np
import pytest

import gradtx
from tests.authors.problem import STEPS
from tests.authors.runs import RECORDED
from tests.support import SCHEDULES, assert_close

T = np.arange(STEPS)


def half_wave(share):
    return (1 + np.cos(np.pi * np.clip(share, 0, 1))) / 2


def stable_then(fall):
    """Hägele et al., 2024: 4 steps up, 6 at the peak, and 9 down to 0.01."""
    share = np.clip((T - 10) / 9, 0, 1)
    return np.where(T < 4, 0.1 * T / 4, 0.01 + 0.09 * fall(share))


def stable(kind):
    return gradtx.warmup_stable_decay_schedule(0.0, 0.1, 4, 6, 9, 0.01, kind)


def cycle(steps):
    peaks = {"init_value": 0.1, "peak_value": 0.1, "end_value": 0.01}
    return peaks | {"warmup_steps": 0, "decay_steps": steps}


KNOTS = {4: 3.0, 14: 0.1}
# An oracle is the name of a recorded scheduler, or the rates themselves.
CASES = {
    "constant_schedule": (gradtx.constant_schedule(0.1), np.full(STEPS, 0.1)),
    "linear_schedule": (gradtx.linear_schedule(0.01, 0.1, 5), "LinearLR"),
    "linear_schedule late": (gradtx.linear_schedule(1, -2, 7, 3), np.interp(T, [3, 10], [1, -2])),
    "polynomial_schedule": (gradtx.polynomial_schedule(0.1, 0.0, 2.5, 17), "PolynomialLR"),
    "polynomial_schedule late": (
        gradtx.polynomial_schedule(0.1, 0.3, 0.5, 10, 4),
        0.3 - 0.2 * np.interp(T, [4, 14], [1, 0]) ** 0.5,
    ),
    "cosine_decay_schedule": (gradtx.cosine_decay_schedule(0.1, 23, 0.1), "CosineAnnealingLR"),
    "cosine_decay_schedule power": (
        gradtx.cosine_decay_schedule(2.0, 15, 0.25, 1.5),
        0.5 + 1.5 * half_wave(T / 15) ** 1.5,
    ),
    "exponential_decay": (gradtx.exponential_decay(0.1, 1, 0.9), "ExponentialLR"),
    "exponential_decay stairs": (gradtx.exponential_decay(0.1, 7, 0.5, staircase=True), "StepLR"),
    "exponential_decay bounded": (
        gradtx.exponential_decay(1.0, 3, 0.5, 2, end_value=0.1),
        np.clip(0.5 ** ((T - 2) / 3), 0.1, 1),
    ),
    "exponential_decay rising": (
        gradtx.exponential_decay(1.0, 3, 2.0, end_value=9.0),
        np.minimum(2 ** (T / 3), 9),
    ),
    "warmup_constant_schedule": (gradtx.warmup_constant_schedule(0.01, 0.1, 5), "LinearLR"),
    "warmup_cosine_decay_schedule": (
        gradtx.warmup_cosine_decay_schedule(0.01, 0.1, 5, 23, 0.02),
        "LinearLR, CosineAnnealingLR",
    ),
    "warmup_exponential_decay_schedule": (
        gradtx.warmup_exponential_decay_schedule(0.01, 0.1, 5, 1, 0.9),
        "LinearLR, ExponentialLR",
    ),
    "warmup_stable_decay_schedule": (stable("linear"), stable_then(lambda x: 1 - x)),
    "warmup_stable_decay_schedule cosine": (stable("cosine"), stable_then(half_wave)),
    "warmup_stable_decay_schedule sqrt": (stable("sqrt"), stable_then(lambda x: 1 - x**0.5)),
    # Vaswani et al., 2017, with a width of 1.
    "warmup_inverse_sqrt_schedule": (
        gradtx.warmup_inverse_sqrt_schedule(0.0, 6**-0.5, 6),
        np.minimum(np.maximum(T, 1) ** -0.5, T * 6**-1.5),
    ),
    "warmup_inverse_sqrt_schedule timescale": (
        gradtx.warmup_inverse_sqrt_schedule(0.0, 1.0, 6, 10),
        np.where(T < 6, T / 6, (10 / (T + 4)) ** 0.5),
    ),
    "join_schedules": (
        gradtx.join_schedules(
            [gradtx.linear_schedule(0.01, 0.1, 5), gradtx.exponential_decay(0.1, 1, 0.9)], [5]
        ),
        "LinearLR, ExponentialLR",
    ),
    "sgdr_schedule": (gradtx.sgdr_schedule(map(cycle, [4, 8, 16])), "CosineAnnealingWarmRestarts"),
    "piecewise_constant_schedule": (
        gradtx.piecewise_constant_schedule(0.1, {3: 0.3, 11: 0.3}),
        "MultiStepLR",
    ),
    "piecewise_interpolate_schedule": (
        gradtx.piecewise_interpolate_schedule("linear", 1.0, KNOTS),
        np.interp(T, [0, 4, 14], [1, 3, 0.3]),
    ),
    "piecewise_interpolate_schedule cosine": (
        gradtx.piecewise_interpolate_schedule("cosine", 1.0, KNOTS),
        np.where(T < 4, 3 - 2 * half_wave(T / 4), 0.3 + 2.7 * half_wave((T - 4) / 10)),
    ),
    # Each of torch's phases is a step shorter: for a quarter of 24 they end at 5, 10 and 23.
    "cosine_onecycle_schedule": (
        gradtx.cosine_onecycle_schedule(23, 0.1, 5.5 / 23, final_div_factor=100),
        "OneCycleLR",
    ),
    "linear_onecycle_schedule": (
        gradtx.linear_onecycle_schedule(23, 0.1, 5.5 / 23, 10.5 / 23, final_div_factor=100),
        "OneCycleLR linear",
    ),
}


def test_every_schedule_has_an_oracle():
    assert {name.split()[0] for name in CASES} == SCHEDULES


@pytest.mark.exhaustive
@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", CASES)
def test_rates(name):
    schedule, oracle = CASES[name]
    expected = np.array(RECORDED[oracle]) if isinstance(oracle, str) else oracle
    assert_close(jax.jit(jax.vmap(lambda t: schedule(t)))(T), expected, rtol=1e-6)
