"""Each matrix is worked on by one device, and the result is that of a single device."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import gradtx
from benchmarks.gpu import hlo
from tests.devices.meshes import both_axis_types, jitted_train, mesh_of, place, same_sharding
from tests.support import assert_close, central_differences, draw, draws, scan_train, stack, step

MUON = gradtx.muon(0.1, stacked="scanned")
OPTIONS = {"relative_eps": 0.1, "update_every": 2, "block_size": 8, "stacked": "scanned"}
OPTIMIZERS = {
    "muon": MUON,
    "normuon": gradtx.normuon(0.1, stacked="scanned"),
    "psgd_kron": gradtx.psgd_kron(0.1, initial_steps=1, **OPTIONS),
    "shampoo": gradtx.shampoo(0.1, **OPTIONS),
    "soap": gradtx.soap(0.1, eps=1e-2, **OPTIONS),
}
# Five matrices of one shape do not divide between four devices, and one is alone.
SHAPES = {f"w{n}": (8, 12) for n in range(5)} | {"one": (16, 4), "b": (3,), "scanned": (4, 8, 12)}
PARAMS, GRADIENTS = draw(0, shapes=SHAPES), draws(3, shapes=SHAPES)
LAYOUTS = {
    "replicated": ({"x": 4}, lambda name, ndim: jax.P()),
    "first axis": ({"x": 4}, lambda name, ndim: jax.P("x")),
    "last axis": ({"x": 4}, lambda name, ndim: jax.P(*[None] * (ndim - 1), "x")),
    "two axes": (
        {"x": 2, "y": 2},
        lambda name, ndim: jax.P(*[None] * (ndim - 2), *("xy" if name < "w2" else "yx")),
    ),
}


def spread(tx, kind):
    return gradtx.shard_state(tx, "x") if kind == AxisType.Auto else tx


@functools.cache
def on_one_device(tx):
    return jitted_train(tx, PARAMS, GRADIENTS)[0]


@both_axis_types
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param(*pair, marks=[pytest.mark.exhaustive] * (pair != ("muon", "two axes")))
        for pair in itertools.product(OPTIMIZERS, LAYOUTS)
        # All share the code that places the matrices.
        if pair[0] in ("muon", "soap") or pair[1] == "two axes"
    ],
)
def test_the_result_and_the_params_sharding(name, layout, kind):
    sizes, spec = LAYOUTS[layout]
    specs = {k: spec(k, len(shape)) if len(shape) > 1 else jax.P() for k, shape in SHAPES.items()}
    params, *gradients = (place(t, mesh_of(kind, **sizes), specs) for t in (PARAMS, *GRADIENTS))
    result, _ = jitted_train(spread(OPTIMIZERS[name], kind), params, gradients)
    assert_close(result, on_one_device(OPTIMIZERS[name]), rtol=1e-3, atol=1e-4)
    assert same_sharding(result, params)


def test_updates_on_their_own_are_split_like_the_params():
    params, tx = (
        place({"a": PARAMS["w0"], "b": PARAMS["w1"]}, mesh_of(), jax.P("x")),
        spread(gradtx.muon(0.1), AxisType.Auto),
    )
    assert same_sharding(tx.update(params, tx.init(params), params)[0], params)


def compiled_text(tx, params):
    lowered = jax.jit(functools.partial(step, tx)).lower(params, tx.init(params), params)
    return lowered.compile().as_text()


@both_axis_types
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.exhaustive
def test_a_device_has_a_quarter_of_the_products(name, kind):
    tx, whole = getattr(gradtx, name)(0.1), draw(0, shapes={f"w{n}": (8, 8) for n in range(4)})
    text = compiled_text(spread(tx, kind), place(whole, mesh_of(kind), jax.P("x")))
    assert 0 < 4 * hlo.count(text)["flops"] == hlo.count(compiled_text(tx, whole))["flops"]


@pytest.mark.parametrize("name", ["psgd_kron", "shampoo", "soap"])
@pytest.mark.exhaustive
def test_a_refresh_is_one_conditional(name):
    assert len(re.findall(r" conditional\(", compiled_text(OPTIMIZERS[name], PARAMS))) == 1


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.exhaustive
def test_a_leaf_in_a_batch_gets_what_it_gets_alone(name):
    alone = getattr(gradtx, name)
    options = {"eps": 0.3} if "muon" in name else {"relative_eps": 0.3, "update_every": 2}
    field, keys = next(iter(options)), ("w0", "w1", "w2")
    params, *gradients = ({k: tree[k] for k in keys} for tree in (PARAMS, *GRADIENTS))
    together = alone(0.1, **options | {field: {"w0": 0.05, "w1": 0.3, "w2": 0.05}})
    result, _ = jitted_train(together, params, gradients)
    for key, value in ("w1", 0.3), ("w2", 0.05):
        tx = alone(0.1, **options | {field: value})
        expected, _ = jitted_train(tx, params[key], [grads[key] for grads in gradients])
        assert_close(result[key], expected, rtol=1e-3, atol=1e-5)


@both_axis_types
@pytest.mark.exhaustive
def test_a_meta_gradient_through_the_exchange(kind, x64):
    shapes = {f"w{n}": (4, 8) for n in range(3)}
    whole, gradients = draw(0, float, shapes), stack(draws(2, float, shapes))

    def end(wrap, params, gradients, beta):
        params, _ = scan_train(wrap(gradtx.muon(0.1, beta=beta)), params, gradients)
        return gradtx.tree.vdot(params, params)

    mesh = mesh_of(kind)
    placed = place(whole, mesh, jax.P("x")), place(gradients, mesh, jax.P(None, "x"))
    with jax.set_mesh(mesh):
        slope = jax.jit(jax.grad(functools.partial(end, lambda tx: spread(tx, kind)), 2))(
            *placed, 0.5
        )
    plain = jax.jit(functools.partial(end, lambda tx: tx, whole, gradients))
    assert_close(slope, central_differences(plain, 0.5), rtol=1e-5)


def test_an_ensemble_that_is_split_along_an_explicit_axis():
    models = [draw(seed, shapes={"a": (4, 6), "b": (4, 6)}) for seed in range(4)]
    tx = gradtx.muon(0.1)

    def first_step(params):
        return step(tx, params, tx.init(params), params)[0]

    mesh = mesh_of(AxisType.Explicit)
    with jax.set_mesh(mesh):
        result = jax.jit(jax.vmap(first_step))(place(stack(models), mesh, jax.P("x")))
    assert_close(result, stack(list(map(first_step, models))), rtol=1e-3, atol=1e-5)


def test_muon_in_bfloat16_is_as_close_as_its_authors_own_iteration():
    g = np.random.default_rng(0).standard_normal((64, 96))

    def iterate(x, dtype):
        x = (x / np.linalg.norm(x)).astype(dtype)
        a, b, c = (np.asarray(k, dtype) for k in (3.4445, -4.775, 2.0315))
        for _ in range(5):
            gram = (x @ x.T).astype(dtype)
            x = a * x + ((b * gram + ((c * gram) @ gram).astype(dtype)) @ x).astype(dtype)
        return x.astype(float)

    tx, exact = gradtx.scale_by_muon(ns_dtype=jnp.bfloat16), iterate(g, float)
    ours = tx.update(np.float32(g), tx.init(np.float32(g)))[0]
    errors = [np.linalg.norm(x - exact) for x in (np.asarray(ours), iterate(g, jnp.bfloat16))]
    assert ours.dtype == np.float32
    assert 1e-3 * np.linalg.norm(exact) < errors[0] < errors[1]
