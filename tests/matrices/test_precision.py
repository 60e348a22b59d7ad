"""Accelerators round the operands of a default-precision product: to 10 bits in TF32, 7 on TPUs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

import gradtx

BITS = [7, pytest.param(10, marks=pytest.mark.exhaustive)]


def with_rounding(program, bits):
    """A traced program as an accelerator runs it: its branches, with its rounded products."""

    def round_operands(*operands, equation):
        rounded = (lax.reduce_precision(x, 8, bits) for x in operands)
        return equation.primitive.bind(*rounded, **equation.params)

    def rewritten(equation):
        name, params = equation.primitive.name, equation.params
        if name == "dot_general" and params["precision"] is None:
            types = [jax.ShapeDtypeStruct(x.aval.shape, x.aval.dtype) for x in equation.invars]
            product = jax.make_jaxpr(functools.partial(round_operands, equation=equation))(*types)
            *roundings, last = product.eqns
            pairs = zip(roundings, equation.invars, strict=True)
            firsts = [rounding.replace(invars=[x]) for rounding, x in pairs]
            return [*firsts, last.replace(outvars=equation.outvars)]
        if platforms := params.get("branches_platforms"):
            default = params["branches"][platforms.index(None)]
            params = params | {"branches": (default,) * len(platforms)}
        return [equation.replace(params={key: inside(x) for key, x in params.items()})]

    def inside(x):
        if type(x) is tuple:
            return tuple(map(inside, x))
        return with_rounding(x, bits) if isinstance(x, ClosedJaxpr) else x

    equations = [new for equation in program.jaxpr.eqns for new in rewritten(equation)]
    return ClosedJaxpr(program.jaxpr.replace(eqns=equations), program.consts)


def decaying(shape, steps):
    """Gradients whose singular values fall from 1 to 1e-3, along directions that last."""
    rng = np.random.default_rng(0)
    left, _, right = np.linalg.svd(rng.standard_normal(shape), full_matrices=False)
    rank = min(shape)
    roots = np.geomspace(1, 1e-3, rank) ** 0.5
    cores = np.eye(rank) + rng.standard_normal((steps, rank, rank)) / rank**0.5
    return np.float32(left * roots @ cores * roots @ right)


def error(tx, gradients, bits):
    """The largest relative change that rounding makes to any step."""

    def run(gradients):
        def step(state, g):
            return tx.update(g, state, g)[::-1]

        return lax.scan(step, tx.init(gradients[0]), gradients)[1]

    program = jax.make_jaxpr(run)(gradients)
    exact, rounded = (
        np.asarray(jax.jit(jaxpr_as_fun(each))(gradients)[0])
        for each in (program, with_rounding(program, bits))
    )
    return max(
        np.linalg.norm(a - b) / np.linalg.norm(a) for a, b in zip(exact, rounded, strict=True)
    )


def test_the_simulation_rounds_default_products_only():
    def squares(x):
        return jax.jit(jnp.matmul)(x, x), jnp.matmul(x, x, precision="highest")

    x = np.float32([[1 + 2**-9]])
    rounded, exact = jaxpr_as_fun(with_rounding(jax.make_jaxpr(squares)(x), 7))(x)
    assert (rounded.item(), exact.item()) == (1, (1 + 2**-9) ** 2)


@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(
    "shape",
    [(32, 128), *(pytest.param(s, marks=pytest.mark.exhaustive) for s in [(64, 64), (128, 32)])],
)
def test_muon_is_as_exact_as_optaxs(shape, bits):
    gradients = decaying(shape, 4)
    ours, theirs = (error(lib.muon(1.0), gradients, bits) for lib in (gradtx, optax.contrib))
    assert 0 < ours < 1.2 * theirs


@pytest.mark.exhaustive
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize(
    "tx",
    [
        gradtx.shampoo(1.0),
        gradtx.soap(1.0),
        pytest.param(gradtx.galore(1.0, 32, 10), marks=pytest.mark.exhaustive),
    ],
    ids=lambda tx: tx.name,
)
def test_preconditioned_steps_stay_close_to_float32(tx, bits):
    assert error(tx, decaying((32, 64), 31), bits) < 0.01
