"""The dialects against outputs recorded from the systems themselves."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gradtx.dialects import caffe2, libtorch, sonnet, torch
from tests.support import assert_close, reference_cases, step

TORCH = reference_cases("torch")
SAME_IN_LIBTORCH = [c for c in TORCH if c["optimizer"] in ("SGD", "Adagrad", "RMSprop")]
RUNS = [
    *((torch, case) for case in TORCH),
    *((libtorch, case) for case in SAME_IN_LIBTORCH if "lr" in case["kwargs"]),
    *((libtorch, case) for case in reference_cases("torch_legacy")),
    *((sonnet, case) for case in reference_cases("sonnet")),
]


def as_tree(leaves):
    def as_leaf(values):
        array = np.array(values, float)
        return array[:, 0] + 1j * array[:, 1] if array.ndim == 2 else array

    return {name: None if values is None else as_leaf(values) for name, values in leaves.items()}


def test_all_torch_optimizers_have_cases():
    elsewhere = {"lr_scheduler", "sparse_adam"}  # test_schedulers.py and core/test_sparse.py
    assert {case["optimizer"].lower() for case in TORCH} == set(torch.__all__) - elsewhere


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("system", "case"), RUNS, ids=[f"{s.__name__.split('.')[-1]}-{c['name']}" for s, c in RUNS]
)
def test_trajectory(system, case):
    options = dict(case["kwargs"])
    if "lrs" in case:
        rate = "learning_rate" if system is sonnet else "lr"
        options[rate] = jax.tree_util.Partial(jnp.take, np.array(case["lrs"]))
    tx = getattr(system, case["optimizer"].lower())(**options)
    params = as_tree(case["params"])
    state = tx.init(params)
    for grads, expected in zip(case["grads"], case["expected"], strict=True):
        params, state = step(tx, params, state, as_tree(grads))
        assert_close(params, as_tree(expected), rtol=1e-9)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("case", reference_cases("higher"), ids=lambda case: case["name"])
@pytest.mark.exhaustive
def test_highers_meta_gradients(case):
    a, c, target, start = (np.array(case[name]) for name in ("a", "c", "t", "w0"))
    inner_gradient = jax.grad(lambda w: jnp.sum(0.5 * a * (w - c) ** 2 + 0.25 * w**4))

    def outer(w, lr):
        tx = getattr(torch, case["optimizer"].lower())(**case["kwargs"] | {"lr": lr})

        def body(carry, _):
            return step(tx, *carry, inner_gradient(carry[0])), None

        (w, _), _ = jax.lax.scan(body, (w, tx.init(w)), length=case["T"])
        return jnp.sum((w - target) ** 2), w

    differentiate = jax.jit(jax.value_and_grad(outer, (0, 1), has_aux=True))
    (loss, end), (by_start, by_rate) = differentiate(start, case["kwargs"]["lr"])
    ours = {"w_T": end, "outer": loss, "d_outer_d_w0": by_start, "d_outer_d_lr": by_rate}
    assert_close(ours, {k: np.array(v) for k, v in case["expected"].items()}, rtol=1e-6)


@pytest.mark.parametrize("case", reference_cases("caffe2"), ids=lambda case: case["name"])
def test_caffe2(case):
    names = ("lr", "grad", "effgrad", "lr_alpha", "normalized_lr_adaption")
    rate = caffe2.learning_rate_adaption(**{name: case[name] for name in names})
    assert rate.dtype == np.float32
    assert_close(rate, case["expected"], rtol=1e-6)
