"""With the params and the state donated, a step needs no parameter-sized temporary."""

import functools

import jax
import jax.numpy as jnp
import pytest

import gradtx
from benchmarks.recipes import RECIPES
from tests.contract.catalogue import TRANSFORMATIONS
from tests.support import step

CASES = TRANSFORMATIONS | {name: recipe.build(gradtx) for name, recipe in RECIPES.items()}
CASES["skipping"] = gradtx.MultiSteps(gradtx.adam(0.1), 2, True, gradtx.skip_not_finite)


def share_of_temporaries(tx, dtype):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(256, 384), (3, 3, 64, 128), (99,)]]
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
