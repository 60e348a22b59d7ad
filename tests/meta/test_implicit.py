"""Implicit gradients match ridge regression's closed form, and failures are loud."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx import meta
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("x64")

X, Y, PROBE = (np.random.default_rng(0).normal(size=shape) for shape in [(12, 3), (12,), (3,)])
# JAX raises either of these for an error inside a compiled program.
FAILURE = jax.errors.JaxRuntimeError, ValueError, FloatingPointError


def ridge(penalty, y, w):
    return jnp.mean((X @ w - y) ** 2) + penalty * w @ w


def solution(penalty, y):
    return jnp.linalg.solve(X.T @ X / len(X) + penalty * jnp.eye(3), X.T @ y / len(X))


def exact(penalty, y=Y):
    return jnp.sin(solution(penalty, y)) @ PROBE


def trained(penalty, y=Y, steps=200, tx=gradtx.sgd(0.2), **options):  # noqa: B008
    result = meta.implicit(
        lambda w, _: ridge(penalty, y, w), tx, jnp.zeros(3), steps=steps, **options
    )
    return jnp.sin(result.params) @ PROBE


def dense_solver(matvec, b):
    return [jnp.linalg.solve(jax.jacfwd(matvec)(b)[0][0], b[0])]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "solver",
    [meta.conjugate_gradient(), meta.neumann(), meta.neumann(300, 0.2), dense_solver],
    ids=["conjugate gradient", "Neumann", "Neumann with a step size", "a function"],
)
def test_ridge_regression(solver):
    ours = jax.jit(jax.value_and_grad(functools.partial(trained, solver=solver), (0, 1)))
    assert_close(ours(0.3, Y), jax.value_and_grad(exact, (0, 1))(0.3, Y), rtol=1e-8)


@pytest.mark.parametrize(
    "transform", [jax.jacfwd, jax.hessian, lambda f: jax.grad(jax.grad(f))], ids=["1", "2", "2r"]
)
@pytest.mark.exhaustive
def test_other_modes_under_vmap(transform):
    penalties = jnp.array([0.1, 0.5])
    assert_close(*(jax.jit(jax.vmap(transform(f)))(penalties) for f in (trained, exact)), 1e-7)


@pytest.mark.exhaustive
def test_with_batches_the_mean_loss_is_minimized():
    def halves(penalty, y):
        def loss(w, batch):
            return jnp.mean((batch[0] @ w - batch[1]) ** 2) + penalty * w @ w

        batches = jnp.tile(X.reshape(2, 6, 3), (200, 1, 1)), jnp.tile(y.reshape(2, 6), (200, 1))
        tx = gradtx.MultiSteps(gradtx.sgd(0.2), 2)
        return jnp.sin(meta.implicit(loss, tx, jnp.zeros(3), batches).params) @ PROBE

    assert_close(*(jax.grad(f, (0, 1))(0.3, Y) for f in (halves, exact)), rtol=1e-8)


@pytest.mark.exhaustive
def test_imaml_with_complex_and_odd_leaves():
    def adapted(start):
        def loss(p):
            return abs(p["z"] - 1j) ** 2 + p["n"] * abs(p["z"] - start) ** 2

        found = {"z": (1j + 3 * start) / 4, "n": 3, "name": "task"}
        return abs(meta.at_minimum(loss, found)["z"])

    assert_close(jax.grad(adapted)(2 + 1j), jax.grad(lambda s: abs(1j + 3 * s) / 4)(2 + 1j), 1e-9)


def test_damping_and_a_zero_cotangent():
    def found(target, **options):
        return meta.at_minimum(lambda p: (p - target) ** 2, target, **options)

    assert_close(jax.grad(functools.partial(found, damping=6.0))(1.0), 2 / (2 + 6), rtol=1e-9)
    assert jax.grad(lambda t: 0 * found(t, solver=meta.neumann()))(1.0) == 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"solver": meta.conjugate_gradient(1)}, "did not converge"),
        ({"solver": meta.neumann(2)}, "did not converge"),
        (
            {
                "solver": meta.neumann(step_size=5.0),
                "tolerance": math.inf,
                "max_distance": math.inf,
            },
            "did not converge",
        ),
        ({"steps": 2}, "needs a minimum"),
        ({"tx": gradtx.sgd(1e3), "max_distance": math.inf}, "needs a minimum"),
        ({"tx": gradtx.chain(gradtx.add_decayed_weights(0.1), gradtx.sgd(1e-3))}, "needs a min"),
    ],
)
@pytest.mark.exhaustive
def test_a_failure_is_never_silent(options, complaint):
    with pytest.raises(FAILURE, match=complaint):
        jax.block_until_ready(jax.jit(jax.grad(functools.partial(trained, **options)))(0.3))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("curvatures", "point"), [([1, 1e-3], [1, 0.0]), ([-1, -1], [1, 1.0])], ids=["flat", "maximum"]
)
def test_a_point_that_only_looks_like_a_minimum_is_refused(curvatures, point):
    def found(target):
        return meta.at_minimum(lambda p: np.array(curvatures) @ (p - target) ** 2, np.array(point))

    with pytest.raises(FAILURE, match=r"needs a minimum|not positive definite"):
        jax.block_until_ready(jax.jacrev(found)(1.0))


def test_a_minimum_at_zero_and_a_traced_decay_of_zero_are_accepted():
    assert_close(jax.grad(lambda c: meta.at_minimum(lambda p: (p - c) ** 2, 1e-12))(0.0), 1.0)
    tx = gradtx.chain(gradtx.add_decayed_weights(0.0), gradtx.sgd(0.2))
    assert_close(jax.jit(lambda tx: trained(0.3, tx=tx))(tx), exact(0.3))


def test_params_with_nothing_to_train_come_back_as_they_are():
    assert meta.at_minimum(lambda p: 1.0, {"n": 3}) == {"n": 3}
    assert meta.implicit(lambda p, _: p**2, gradtx.freeze(True), 2.0, steps=1).params == 2


@pytest.mark.exhaustive
def test_a_task_on_each_device():
    def task(penalty, target):
        def loss(p, _):
            return jnp.sum((p - target) ** 2) + penalty * p @ p

        return meta.implicit(loss, gradtx.sgd(0.2), jnp.zeros(1), steps=60).params

    targets = jnp.arange(4.0)
    slopes = jax.pmap(jax.jacrev(task), in_axes=(None, 0))(1.0, targets)
    assert_close(slopes[:, 0], -targets / 2**2, rtol=1e-9)
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,))
    with pytest.raises(TypeError, match="Use vmap under a sharded jit"):
        jax.shard_map(task, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))(
            1.0, targets
        )


def test_a_short_series_can_be_accepted():
    def found(target):
        options = {"solver": meta.neumann(3, 0.25), "tolerance": math.inf}
        return meta.at_minimum(lambda p: (p - target) ** 2, target, **options)

    assert_close(jax.grad(found)(1.0), 1 - 0.5**3, rtol=1e-12)
