"""Shampoo and SOAP against their papers' algorithms in NumPy, and which leaves are matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from gradtx.linalg import inverse_fourth_root
from tests.support import assert_close, central_differences, draw, draws, outputs

pytestmark = pytest.mark.usefixtures("x64")

GRADIENTS = [grads["w"] for grads in draws(12, float, {"w": (5, 3)})]


def power(matrix, exponent):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T


def shampoo_steps(gradients, eps, every=1):
    """Gupta et al., 2018, algorithm 1, with the roots kept for `every` steps."""
    left, right = (eps * np.eye(n) for n in gradients[0].shape)
    for t, g in enumerate(gradients):
        left, right = left + g @ g.T, right + g.T @ g
        if t % every == 0:
            roots = power(left, -1 / 4), power(right, -1 / 4)
        yield roots[0] @ g @ roots[1]


def soap_steps(gradients, b1, b2, eps, every, kl):
    """Vyas et al., 2024, algorithms 3 and 4, with the bias correction and sorting of their code."""
    rows, columns = gradients[0].shape
    q_left, q_right, m, v = np.eye(rows), np.eye(columns), 0, 0
    left, right = 0 * q_left, 0 * q_right
    for t, g in enumerate(gradients, 1):
        m = b1 * m + (1 - b1) * g
        v = b2 * v + (1 - b2) * (q_left.T @ g @ q_right) ** 2
        n = (q_left.T @ m @ q_right) / (1 - b1**t) / (np.sqrt(v / (1 - b2**t)) + eps)
        yield q_left @ n @ q_right.T
        new = g @ g.T, g.T @ g
        if kl:  # Lin et al., 2025
            new = (
                x @ np.linalg.solve(q * (np.diag(q.T @ side @ q) + 0.1 * b2**t) @ q.T, x.T) / len(q)
                for x, side, q in ((g, right, q_right), (g.T, left, q_left))
            )
        left, right = (b2 * a + (1 - b2) * b for a, b in zip((left, right), new, strict=True))
        if t % every == 0:
            rows = np.argsort(-np.diag(q_left.T @ left @ q_left))
            columns = np.argsort(-np.diag(q_right.T @ right @ q_right))
            q_left, q_right, v = q_left[:, rows], q_right[:, columns], v[rows][:, columns]
            q_left, q_right = np.linalg.qr(left @ q_left)[0], np.linalg.qr(right @ q_right)[0]


@pytest.mark.parametrize("every", [1, 4])
def test_shampoo(every):
    tx = gradtx.shampoo(0.5, None, None, 1e-3, grafting=None, relative_eps=0, update_every=every)
    expected = [-0.5 * step for step in shampoo_steps(GRADIENTS, 1e-3, every)]
    assert_close(outputs(tx, GRADIENTS), expected, rtol=1e-9)


def test_shampoo_in_blocks_with_grafting():
    tx = gradtx.shampoo(
        0.5,
        None,
        None,
        1e-3,
        grafting=gradtx.identity(),
        relative_eps=0,
        update_every=1,
        block_size=3,
    )
    halves = [shampoo_steps([g[rows] for g in GRADIENTS], 1e-3) for rows in (slice(3), slice(3, 5))]
    steps = map(np.vstack, zip(*halves, strict=True))
    expected = [
        -0.5 * s * np.linalg.norm(g) / np.linalg.norm(s)
        for s, g in zip(steps, GRADIENTS, strict=True)
    ]
    assert_close(outputs(tx, GRADIENTS), expected, rtol=1e-9)


@pytest.mark.parametrize("kl", [False, True])
def test_soap(kl):
    tx = gradtx.soap(0.5, 0.8, 0.9, 1e-6, kl=kl, relative_eps=0, update_every=3)
    expected = [-0.5 * step for step in soap_steps(GRADIENTS, 0.8, 0.9, 1e-6, 3, kl)]
    assert_close(outputs(tx, GRADIENTS), expected, rtol=1e-9)


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", [gradtx.shampoo, gradtx.soap])
def test_they_beat_tuned_adam_on_an_ill_conditioned_problem(optimizer):
    def stretch(seed):
        turn = np.linalg.qr(np.random.default_rng(seed).normal(size=(16, 16)))[0]
        return turn * np.geomspace(0.03, 1, 16) @ turn.T

    left, right, start = stretch(0), stretch(1), draw(0, float, {"w": (16, 16)})["w"]

    def final(build, rate, b1):
        tx = build(gradtx.linear_schedule(rate, 0, 300), b1=b1)
        result = gradtx.meta.unroll(
            lambda w, _: jnp.sum((left @ w @ right) ** 2), tx, start, steps=300
        )
        return result.losses[-1]

    def tuned(build):
        grid = [axis.ravel() for axis in np.meshgrid(np.geomspace(3e-3, 3, 10), [0.9, 0.97])]
        return jnp.nanmin(jax.vmap(lambda *point: final(build, *point))(*grid))

    assert 10 * tuned(optimizer) < tuned(gradtx.adam)


@pytest.mark.exhaustive
def test_the_roots_derivatives_hold_where_eigenvalues_repeat():
    change = draw(0, float, {"x": (3, 3)})["x"]

    def entry(t):
        matrix = np.diag([2.0, 2.0, 0.1]) + t * (change + change.T)
        return inverse_fourth_root(matrix, jnp.array(0.5), jnp.array(0.1))[0, 1]

    for _ in range(3):
        assert_close(jax.grad(entry)(0.0), central_differences(jax.jit(entry), 0.0, 1e-5), 1e-6)
        entry = jax.grad(entry)


MATRIX_OPTIMIZERS = [gradtx.muon, gradtx.shampoo, gradtx.soap]


def last_update(tx, gradients):
    return outputs(tx, gradients)[-1]


@pytest.mark.parametrize("optimizer", MATRIX_OPTIMIZERS)
@pytest.mark.exhaustive
def test_stacks_and_convolutions_are_seen_as_matrices(optimizer):
    options = {"grafting": None} if optimizer is gradtx.shampoo else {}
    tx, told = optimizer(0.1, **options), optimizer(0.1, stacked="layers", **options)
    gradients = draws(11, float, {"a": (2, 4, 3), "b": (2, 2, 2, 3)})

    def wrapped(g):
        channels_first = np.moveaxis(g["b"], (3, 2), (0, 1))
        return {"layers": g["a"], "conv": [{"kernel": g["b"]}, {"weight": channels_first}]}

    last = last_update(told, list(map(wrapped, gradients)))
    flax, equinox = last["conv"]
    layers = last_update(tx, [[*g["a"], g["b"].reshape(8, 3)] for g in gradients])
    assert_close([*last["layers"], flax["kernel"].reshape(8, 3)], layers, rtol=1e-7)
    flat = [wrapped(g)["conv"][1]["weight"].reshape(3, 8).T for g in gradients]
    assert_close(equinox["weight"].reshape(3, 8).T, last_update(tx, flat), rtol=1e-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize("optimizer", MATRIX_OPTIMIZERS)
def test_embeddings_and_stacked_biases_are_treated_as_vectors(optimizer):
    gradients = draws(11, float, {"embedding": (6, 3), "bias": (2, 3)})
    as_vectors = jax.tree.map(np.ravel, gradients)
    ours = jax.tree.map(np.ravel, last_update(optimizer(0.1), gradients))
    assert_close(ours, last_update(optimizer(0.1), as_vectors), rtol=1e-12)


@pytest.mark.parametrize("optimizer", [gradtx.shampoo, gradtx.soap, gradtx.galore])
def test_decompositions_run_only_inside_a_branch(optimizer):
    tx, params = optimizer(0.1), jnp.ones((4, 3))
    text = jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()
    everywhere, always = text, text[text.index("\nENTRY") :]
    assert "lapack" in everywhere
    assert "lapack" not in always


def test_axes_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match=r"does not fit params\['w'\]"):
        gradtx.soap(0.1, weight_dimension_numbers=gradtx.DimensionNumbers(0, 2)).init(draw(0))
    with pytest.raises(ValueError, match=r"params\['b'\] does not count as a matrix"):
        gradtx.scale_by_muon().init(draw(0))


def test_attention_heads_are_joined():
    gradients = [g["w"] for g in draws(2, float, {"w": (6, 6)})]

    def heads(g):
        return {"query": {"kernel": g.reshape(6, 2, 3)}, "out": {"kernel": g.reshape(2, 3, 6)}}

    expected = heads(last_update(gradtx.muon(0.1), gradients))
    assert_close(last_update(gradtx.muon(0.1), list(map(heads, gradients))), expected, 1e-9)


@pytest.mark.parametrize("optimizer", [gradtx.shampoo, gradtx.soap, gradtx.galore])
def test_no_stack_reaches_lapack_whole(optimizer):
    """Several such calls at once can hang JAX's thread pool."""
    tx = optimizer(0.1, weight_dimension_numbers=gradtx.DimensionNumbers(1, 2))
    params = jnp.ones((7, 4, 3))
    text = jax.jit(tx.update).lower(params, tx.init(params), params).compile().as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="lapack' in line]
    assert calls
    assert not any("[7," in call for call in calls)


@pytest.mark.parametrize(
    "spectrum", [np.arange(1, 65) ** -1.5, np.eye(64)[0]], ids=["falling", "rank 1"]
)
def test_muon_in_float32_is_close_to_the_plain_iteration_in_float64(spectrum):
    left, _, right = np.linalg.svd(draw(0, float, {"w": (64, 256)})["w"], full_matrices=False)
    x = gradient = left * spectrum @ right / np.linalg.norm(spectrum)
    for _ in range(5):
        x = 3.4445 * x + (-4.775 * x @ x.T + 2.0315 * x @ x.T @ x @ x.T) @ x
    (ours,) = outputs(gradtx.scale_by_muon(), [gradient.astype(np.float32)])
    assert np.linalg.norm(ours - x) < 2e-3 * np.linalg.norm(x)
