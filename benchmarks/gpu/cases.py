"""The steps that are counted and timed, each beside optax's nearest."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import gradtx
from benchmarks import catalogue, models
from benchmarks.recipes import RATE, RECIPES, WINDOW, adamw, clipped, one_call, step_function

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit


class Case(NamedTuple):
    ours: Any
    theirs: Any
    dtype: Any = jnp.float32
    period: float = math.inf
    """How many steps there are for each one that takes a conditional's costly branch."""
    step: Callable = step_function
    tree: str | None = None
    """The name of its own tree, if it has one."""
    mesh: tuple = (AUTO, {"x": 1})
    spec: Callable = lambda shape: jax.P()
    inputs: Callable = lambda lib, params: (params, params)
    """The step's first and last argument, from abstract params."""

    def of(self, lib):
        return self.ours if lib is gradtx else self.theirs


def _both(build, **options):
    return Case(build(gradtx), build(optax), **options)


RECIPE_CASES = {
    name: _both(recipe.build, period=recipe.window if recipe.window > 1 else math.inf)
    for name, recipe in RECIPES.items()
}

_ACCUMULATING = RECIPES["accumulate + clip + AdamW"].build
STORAGE_CASES = {
    "accumulate + clip + AdamW, `apply_gradients`": _both(
        _ACCUMULATING, period=WINDOW, step=one_call
    ),
    "bfloat16 clip + AdamW, master weights": _both(clipped, dtype=jnp.bfloat16),
    "bfloat16 clip + AdamW, stochastic rounding": Case(
        gradtx.stochastic_rounding(clipped(gradtx)), clipped(optax), jnp.bfloat16
    ),
    "8-bit clip + AdamW": Case(gradtx.quantize_state(clipped(gradtx)), clipped(optax)),
    "offloaded AdamW": Case(gradtx.offload_state(adamw(gradtx)), adamw(optax)),
}

_PERIODS = {"conditionally_mask": 2, "galore": 200, "lbfgs": 1, "sam": 2}
_PERIODS |= dict.fromkeys(("shampoo", "soap", "sophia"), 10)


def _catalogue_inputs(name, lib, params):
    if name == "dpsgd":
        return params, jax.tree.map(
            lambda x: x.update(shape=(catalogue.EXAMPLES, *x.shape)), params
        )
    return lib.LookaheadParams(params, params) if name == "lookahead" else params, params


CATALOGUE_CASES = {
    name: Case(
        *catalogue.pair(name),
        period=_PERIODS.get(name, math.inf),
        step=functools.partial(catalogue.step_function, name),
        inputs=functools.partial(_catalogue_inputs, name),
    )
    for name in [*sorted(catalogue.BUILDERS), *catalogue.OURS_ALONE]
}


def _by_rows(shape):
    return jax.P(*[None] * (len(shape) - 2), "x")


def _on_both_axes(shape):
    return jax.P(*("xy" if shape[0] > shape[1] else "yx"))


def muon(tree="decoder-matrices", kind=AUTO, spec=_by_rows, sizes=None, **options):
    """On Explicit axes it needs no `shard_state`."""
    is_stacked, sizes = "scanned" in tree, sizes or {"x": 8}
    ours = gradtx.muon(RATE, stacked=is_stacked, **options)
    axes = optax.contrib.MuonDimensionNumbers(1, 2) if is_stacked else None
    theirs = optax.contrib.muon(RATE, muon_weight_dimension_numbers=axes)
    ours = gradtx.shard_state(ours, "x") if kind == AUTO and sizes["x"] > 1 else ours
    return Case(ours, theirs, tree=tree, mesh=(kind, sizes), spec=spec)


def _spread(factory, period=10):
    ours = gradtx.shard_state(factory(RATE), "x")
    return muon()._replace(ours=ours, theirs=None, period=period)


MATRIX_CASES = {
    "Muon": muon(sizes={"x": 1}),
    "Muon in bfloat16": muon(sizes={"x": 1}, ns_dtype=jnp.bfloat16),
    "NorMuon": Case(gradtx.normuon(RATE), None, tree="decoder-matrices"),
    "PSGD Kron": Case(gradtx.psgd_kron(RATE), None, period=10, tree="decoder-matrices"),
    "Shampoo": Case(gradtx.shampoo(RATE), None, period=10, tree="decoder-matrices"),
    "SOAP": Case(gradtx.soap(RATE), None, period=10, tree="decoder-matrices"),
}

DEVICE_CASES = {
    "clip + AdamW, FSDP": _both(clipped, tree="decoder", mesh=(AUTO, {"x": 8}), spec=_by_rows),
    "the same, Explicit": _both(clipped, tree="decoder", mesh=(EXPLICIT, {"x": 8}), spec=_by_rows),
    "Muon, FSDP": muon(),
    "Muon, FSDP, Explicit": muon(kind=EXPLICIT)._replace(theirs=None),
    "Muon, FSDP, bfloat16": muon(ns_dtype=jnp.bfloat16)._replace(theirs=None),
    "Muon, FSDP, 6 layers": muon("six-layers"),
    "Muon, FSDP, scanned": muon("scanned-matrices"),
    "Muon, FSDP and tensor-parallel": muon(spec=_on_both_axes, sizes={"x": 4, "y": 2}),
    "Muon, replicated": muon(spec=lambda shape: jax.P()),
    "NorMuon, FSDP": _spread(gradtx.normuon, math.inf),
    "PSGD Kron, FSDP": _spread(gradtx.psgd_kron),
    "Shampoo, FSDP": _spread(gradtx.shampoo),
    "SOAP, FSDP": _spread(gradtx.soap),
}


def _training(tree, loss, batch, build, period=math.inf):
    def step(lib, tx):
        update = one_call(lib, tx)
        return lambda params, state, batch: update(params, state, jax.grad(loss)(params, batch))

    def inputs(lib, params):
        return params, batch.update(sharding=jax.tree.leaves(params)[0].sharding)

    return _both(build, period=period, step=step, tree=tree, inputs=inputs)


_MODELS = {
    "scanned transformer": (
        "scanned",
        models.scanned_loss,
        jax.ShapeDtypeStruct((4, 512), jnp.int32),
    ),
    "transformer": ("transformer", models.language_loss, jax.ShapeDtypeStruct((4, 128), jnp.int32)),
    "ResNet-50": (
        "resnet50",
        models.resnet_loss,
        jax.ShapeDtypeStruct((8, 224, 224, 3), jnp.float32),
    ),
}
TRAINING_CASES = {
    f"{name}, {recipe}": _training(*model, RECIPES[recipe].build, RECIPE_CASES[recipe].period)
    for name, model in _MODELS.items()
    for recipe in ("clip + AdamW", "accumulate + clip + AdamW")
}
