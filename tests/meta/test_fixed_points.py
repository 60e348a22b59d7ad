"""Implicit gradients where the gradient is not zero, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx
from gradtx import meta
from tests.support import assert_close, central_differences

pytestmark = pytest.mark.usefixtures("x64")
slow = pytest.mark.exhaustive

H = np.array([[2, 0.5, 0.3], [0.5, 1, 0.2], [0.3, 0.2, 1.5]])
B = np.array([2.0, -0.4, 1.0])


def test_a_map_that_is_not_symmetric_at_two_orders():
    def ours(matrix):
        point = jnp.linalg.solve(jnp.eye(3) - matrix, B)
        return meta.at_fixed_point(lambda x, m: {"x": m @ x["x"] + B}, {"x": point}, matrix)["x"][0]

    def exact(matrix):
        return jnp.linalg.solve(jnp.eye(3) - matrix, B)[0]

    def both(f):
        return jax.jit(lambda m: jax.jvp(jax.grad(f), (m,), (H,)))(np.triu(H) / 3)

    assert_close(both(ours), both(exact), rtol=1e-8, atol=1e-10)


def on(rows, b, extra=0.0):
    """The solution of H·p + extra·p = b on some rows, with zeros on the others."""
    part = jnp.linalg.solve(H[np.ix_(rows, rows)] + extra * np.eye(len(rows)), b[np.array(rows)])
    return jnp.zeros(3).at[np.array(rows)].set(part)


def proximal(threshold):
    def shrink(updates, params):
        moved = params + updates
        return jnp.sign(moved) * jnp.maximum(abs(moved) - threshold, 0) - params

    return gradtx.stateless(shrink)


DECAYING = gradtx.exponential_decay(0.2, 25, 0.5)
CASES = {
    "constraint": (
        lambda s: gradtx.chain(gradtx.sgd(s, 0.5), gradtx.keep_params_nonnegative()),
        lambda b, s: on([0, 2], b),
    ),
    "Adam with a constraint": (
        lambda s: gradtx.chain(gradtx.adam(DECAYING, 0.7), gradtx.keep_params_nonnegative()),
        lambda b, s: on([0, 2], b),
    ),
    "proximal step after a warm-up": (
        lambda s: gradtx.chain(gradtx.sgd(gradtx.linear_schedule(0, 0.4, 5)), proximal(s)),
        lambda b, s: on([0], b - s / 0.4),
    ),
    "weight decay": (
        lambda s: gradtx.chain(gradtx.add_decayed_weights(s), gradtx.sgd(0.2, 0.5)),
        lambda b, s: on([0, 1, 2], b, s),
    ),
    "a decay of 0": (
        lambda s: gradtx.chain(gradtx.add_decayed_weights(s - 0.35), gradtx.sgd(0.3)),
        lambda b, s: on([0, 1, 2], b, s - 0.35),
    ),
    "optax's decay, after the momentum": (
        lambda s: optax.chain(optax.trace(0.5), optax.add_decayed_weights(s), optax.scale(-0.2)),
        lambda b, s: on([0, 1, 2], b, s / 2),
    ),
    "optax's Adam": (lambda s: optax.adam(DECAYING, 0.7), lambda b, s: on([0, 1, 2], b)),
}


def trained(build, b, s):
    return meta.implicit(
        lambda p, _: p @ H @ p / 2 - b @ p, build(s), jnp.ones(3), steps=200
    ).params


@slow
@pytest.mark.parametrize(("build", "exact"), CASES.values(), ids=list(CASES))
def test_implicit_follows_the_optimizer_to_where_it_rests(build, exact):
    ours, theirs = (
        jax.jit(jax.value_and_grad(lambda *x, f=f: f(*x) @ np.array([1, 2, 3.0]), (0, 1)))(B, 0.35)
        for f in (lambda b, s: trained(build, b, s), exact)
    )
    assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


@slow
def test_adamw_matches_central_differences_where_it_converges():
    def build(decay):
        return gradtx.adamw(0.3, 0.5, 0.7, eps=1.0, weight_decay=decay)

    def unrolled(point):
        def loss(p, _):
            return p @ H @ p / 2 - point[0] @ p

        return meta.unroll(loss, build(point[1]), jnp.ones(3), steps=400).params[0]

    ours = jax.grad(lambda point: trained(build, *point)[0])((B, 0.2))
    assert_close(ours, central_differences(jax.jit(unrolled), (B, 0.2)), rtol=1e-4)


@slow
def test_each_task_has_its_status_and_one_that_failed_adds_nothing():
    def task(target, rate):
        def loss(p, _):
            return jnp.sum((p - target) ** 2) / 2

        run, status = meta.implicit(
            loss, gradtx.sgd(rate), jnp.zeros(2), steps=200, return_status=True
        )
        return jnp.where(status.converged, jnp.sum(run.params**2), 0), status

    def total(target):
        losses, status = jax.vmap(task, (None, 0))(target, jnp.array([0.5, 1e-3, 1e9]))
        return losses.sum(), status

    slope, status = jax.jit(jax.grad(total, has_aux=True))(3.0)
    assert status.converged.tolist() == [True, False, False]
    assert_close((slope, status.distance[1]), (12.0, 0.999**200 / (1 - 0.999**200)))
    assert status.residual[0] < 1e-9

    options = {"solver": meta.gmres(1), "return_status": True}
    _, status = meta.at_fixed_point(lambda x, b: x - H @ x + b, np.linalg.solve(H, B), B, **options)
    assert not status.converged
    assert status.residual > 0.01


@slow
def test_gauss_newton_stands_in_for_the_hessian():
    def end(y, **options):
        def model(p, _):
            return jnp.array([p, p**2])

        def head(outputs, _):
            return jnp.sum((outputs - jnp.array([y, 0.25])) ** 2) / 2

        return meta.implicit(head, gradtx.sgd(0.1), 0.5, steps=99, gauss_newton=model).params

    # p − y + 2·p·(p² − 1/4) = 0 at p = 1, where JᵀJ is 5 and the Hessian 6.5.
    assert_close(jax.value_and_grad(end)(2.5), (1.0, 1 / 5), rtol=1e-6)


def test_a_point_that_is_not_fixed_is_refused():
    with pytest.raises(Exception, match="needs a minimum or a fixed point"):
        jax.block_until_ready(meta.at_fixed_point(lambda x, a: a * x + 1, 1.0, 0.5))
    with pytest.raises(ValueError, match=r"needs the shape \(\)"):
        meta.at_fixed_point(lambda x, a: a * x, 1.0, B)
