"""The core optimizers and combinators have optax's numbers."""

import functools

import jax
import numpy as np
import optax
import optax.contrib
import pytest

import gradtx
from tests.optimizers.peer import BOTH, grid, rate
from tests.support import assert_close, draw, draws, jitted, train

MASK = {"b": False, "w": True}
LR = {"learning_rate": 0.1}
ADAM = {"b1": 0.7, "b2": 0.8, "eps": 1e-2, "eps_root": 1e-3}
RMS = {"decay": 0.7, "eps": 1e-2, "initial_scale": 0.3}
CASES = [
    *((name, LR) for name in ("sgd", "adagrad", "rmsprop", "adam", "adamw", "amsgrad", "adadelta")),
    *((f"scale_by_{name}", {}) for name in ("rms", "stddev", "rss", "adam", "amsgrad", "adadelta")),
    *((name, {}) for name in ("identity", "set_to_zero", "add_decayed_weights", "adadelta")),
    *grid("sgd", LR, momentum=(0.0, 0.8), nesterov=BOTH),
    *grid("adagrad", LR, initial_accumulator_value=(0.0, 0.5), eps=(1e-2,)),
    *grid("rmsprop", LR | RMS, eps_in_sqrt=BOTH, centered=BOTH, bias_correction=BOTH),
    *grid("rmsprop", {"learning_rate": rate, "momentum": 0.6}, centered=BOTH, nesterov=BOTH),
    *grid("adam", LR | ADAM, nesterov=BOTH, b1=(0.0, 0.7)),
    *grid("adamw", ADAM, learning_rate=(rate,), weight_decay=(0.2, rate), mask=(None, MASK)),
    *grid("amsgrad", LR | ADAM, bias_correction_mu=BOTH, bias_correction_nu=BOTH),
    *grid("adadelta", LR, rho=(0.0, 0.6), weight_decay=(0.2,), weight_decay_mask=(None, MASK)),
    *grid("trace", decay=(0.8,), nesterov=BOTH),
    *grid("ema", decay=(0.8,), debias=BOTH),
    *grid("scale_by_learning_rate", learning_rate=(None, 0.1, rate), flip_sign=BOTH),
    ("scale", {"step_size": -2}),
    ("scale_by_schedule", {"step_size_fn": rate}),
    ("clip", {"max_delta": 0.5}),
    *grid("clip_by_global_norm", max_norm=(0.5, 3.0, 100.0)),
    ("freeze", {"mask": MASK}),
]

COMPOSITIONS = {
    "chain": lambda lib: lib.chain(lib.clip(1.0), lib.trace(0.5), lib.sgd(rate, 0.3)),
    "named_chain": lambda lib: lib.named_chain(("a", lib.ema(0.5)), ("b", lib.adam(0.1))),
    "masked": lambda lib: lib.chain(lib.masked(lib.scale_by_adam(), MASK), lib.sgd(0.1)),
    "two masks": lambda lib: lib.chain(
        lib.masked(lib.adam(0.1), MASK), lib.masked(lib.sgd(0.1), {"b": True, "w": False})
    ),
    "partition": lambda lib: lib.partition(
        {"x": lib.chain(lib.clip_by_global_norm(0.5), lib.sgd(rate)), "y": lib.adam(0.1)},
        {"b": "x", "w": "y"},
    ),
    "norm before freeze": lambda lib: lib.chain(
        lib.scale_by_adam(), lib.clip_by_global_norm(0.5), lib.freeze(MASK), lib.sgd(0.1)
    ),
    "norm after freeze": lambda lib: lib.chain(
        lib.freeze(MASK), lib.clip_by_global_norm(0.5), lib.sgd(0.1)
    ),
    "MultiSteps": lambda lib: lib.MultiSteps(lib.adam(rate), 3, accumulator_dtype=float),
    "MultiSteps of sums": lambda lib: lib.MultiSteps(
        lib.sgd(rate, 0.5), lambda n: n + 1, use_grad_mean=False, accumulator_dtype=float
    ),
    "MultiSteps that skips": lambda lib: lib.MultiSteps(
        lib.adam(0.1),
        2,
        should_skip_update_fn=functools.partial(lib.skip_large_updates, max_squared_norm=8.0),
        accumulator_dtype=float,
    ),
    "apply_if_finite": lambda lib: lib.apply_if_finite(lib.adam(rate), 2),
}


def assert_same_run(ours, theirs, dtype=np.float64, rtol=1e-9):
    params, gradients = draw(0, dtype), draws(7, dtype)
    expected, _ = train(jitted(theirs), params, gradients, lib=optax)
    assert_close(train(ours, params, gradients)[0], expected, rtol)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("name", "options"), CASES, ids=[name for name, _ in CASES])
def test_options(name, options):
    assert_same_run(getattr(gradtx, name)(**options), getattr(optax, name)(**options))


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("name", COMPOSITIONS)
def test_compositions(name):
    assert_same_run(COMPOSITIONS[name](gradtx), COMPOSITIONS[name](optax))


@pytest.mark.usefixtures("x64")
def test_complex_leaves():
    for name, options in [("adamw", {}), ("adagrad", {}), ("rmsprop", {"centered": True})]:
        ours, theirs = (getattr(lib, name)(0.1, **options) for lib in (gradtx, optax))
        theirs = optax.chain(theirs)
        assert_same_run(ours, theirs, np.complex128)
    assert_same_run(
        gradtx.split_real_and_imaginary(gradtx.adamw(0.1)),
        optax.contrib.split_real_and_imaginary(optax.adamw(0.1)),
        np.complex128,
    )


@pytest.mark.usefixtures("x64")
def test_narrower_state_on_request():
    for name, option in [
        ("adam", "mu_dtype"),
        ("amsgrad", "mu_dtype"),
        ("ema", "accumulator_dtype"),
    ]:
        ours, theirs = (getattr(lib, name)(0.1, **{option: np.float32}) for lib in (gradtx, optax))
        assert_same_run(ours, theirs, rtol=1e-5)
        assert np.float32 in [x.dtype for x in jax.tree.leaves(ours.init(draw(0, float)))]
