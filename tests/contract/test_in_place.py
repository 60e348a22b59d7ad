"""With the params and the state donated, a step needs no parameter-sized temporary."""

import functools

import jax
import jax.numpy as jnp
import pytest

import gradtx
from benchmarks.recipes import RECIPES
from tests.contract.catalogue import TRANSFORMATIONS, has_link
from tests.support import step

# docs/performance.md shows what these need.
NEED_TEMPORARIES = [
    *("add_noise", "differentially_private_aggregate", "flatten"),
    *("scale_by_galore", "scale_by_muon", "scale_by_shampoo", "scale_by_soap", "scale_by_lbfgs"),
    *("scale_by_backtracking_linesearch", "scale_by_zoom_linesearch", "sam"),
    *("scale_by_optimistic_gradient", "scale_by_rprop", "dadapt_step"),
    *("scale_by_sm3", "hutchinson_estimator_diag_hessian"),
    *("graft", "lookahead", "mechanize"),
    "polyak_sgd",
    *("cautious", "prodigy", "schedule_free"),  # with JAX 0.12
]
IN_PLACE = {k: tx for k, tx in TRANSFORMATIONS.items() if not has_link(tx, *NEED_TEMPORARIES)}
CASES = IN_PLACE | {name: recipe.build(gradtx) for name, recipe in RECIPES.items()}
CASES["skipping"] = gradtx.MultiSteps(gradtx.adam(0.1), 2, True, gradtx.skip_not_finite)

SHAPES = [(256, 384), (3, 3, 64, 128), (99,)] * 3


def share_of_temporaries(tx, dtype):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in SHAPES]
    donating = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    compiled = donating.lower(params, jax.eval_shape(tx.init, params), params).compile()
    size = sum(p.size * p.dtype.itemsize for p in params)
    return compiled.memory_analysis().temp_size_in_bytes / size


@pytest.mark.parametrize("name", CASES)
def test_float32(name):
    assert share_of_temporaries(CASES[name], jnp.float32) < 0.25


@pytest.mark.parametrize("name", RECIPES)
def test_bfloat16(name):
    assert share_of_temporaries(CASES[name], jnp.bfloat16) < 0.25


@pytest.mark.parametrize("name", RECIPES)
def test_complex(name):
    assert share_of_temporaries(CASES[name], jnp.complex64) < 0.25
