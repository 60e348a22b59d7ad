"""With the params and the state donated, a step needs no more temporary memory than it must."""

import functools

import jax
import jax.numpy as jnp
import pytest

import gradtx
from benchmarks.recipes import RECIPES
from tests.contract.catalogue import QUICK, TRANSFORMATIONS, case
from tests.support import AS_SHIPPED, step

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests/h100 is for GPUs")

CEILING, MARGIN = 0.25, 0.1
# The shares of those that need more, as measured with JAX 0.10 and with JAX 0.12.
# docs/performance.md says what they hold.
MEASURED = {
    "acprop": (2.00, 2.00),
    "add_noise": (2.38, 2.19),
    "cautious": (0.19, 1.14),
    "cocob": (1.67, 0.00),
    "dadapt_adamw": (1.00, 1.00),
    "differentially_private_aggregate": (6.00, 6.00),
    "dog": (0.34, 0.34),
    "dpsgd": (6.00, 6.00),
    "flatten": (1.00, 1.00),
    "galore": (0.51, 0.51),
    "graft": (0.13, 1.02),
    "hutchinson_estimator_diag_hessian": (2.38, 2.19),
    "lbfgs": (5.14, 5.33),
    "lbfgs(linesearch,learning_rate,memory_size)": (2.33, 2.00),
    "lookahead": (0.00, 1.00),
    "lookahead(reset_state)": (0.00, 1.00),
    "mechanize": (1.00, 2.00),
    "momo_adam": (1.00, 1.00),
    "muon": (0.57, 0.57),
    "muon(preconditioning,adaptive)": (1.46, 1.14),
    "noisy_sgd": (2.38, 2.19),
    "optimistic_adam": (1.33, 2.00),
    "optimistic_adam_v2": (1.33, 2.00),
    "optimistic_gradient_descent": (1.00, 1.00),
    "polyak_sgd": (0.33, 1.00),
    "prodigy": (0.00, 1.00),
    "sam(opaque_mode)": (0.00, 0.67),
    "scale_by_acprop": (2.00, 2.00),
    "scale_by_backtracking_linesearch": (0.33, 2.00),
    "scale_by_cocob": (1.67, 0.00),
    "scale_by_galore": (0.51, 0.51),
    "scale_by_lbfgs": (2.33, 2.00),
    "scale_by_muon": (0.57, 0.63),
    "scale_by_optimistic_gradient": (1.00, 1.00),
    "scale_by_shampoo": (2.75, 2.75),
    "scale_by_sm3": (1.00, 1.00),
    "scale_by_soap": (2.96, 2.96),
    "scale_by_soap(kl,eps,relative_eps,update_every)": (2.96, 2.96),
    "scale_by_zoom_linesearch": (2.00, 2.00),
    "schedule_free": (0.00, 1.00),
    "schedule_free_adamw": (0.00, 1.00),
    "schedule_free_sgd": (0.00, 1.00),
    "shampoo": (1.56, 1.79),
    "sm3": (1.00, 1.00),
    "soap": (2.73, 2.73),
    "sophia": (2.53, 2.33),
    **dict.fromkeys(("dynamic_loss_scale", "with_metrics"), (1.00, 1.00)),
    **dict.fromkeys(("normuon", "scale_by_normuon"), (0.77, 0.77)),
    **dict.fromkeys(("psgd_kron", "scale_by_kron"), (3.24, 3.24)),
}

CASES = TRANSFORMATIONS | {name: recipe.build(gradtx) for name, recipe in RECIPES.items()}
CASES["skipping"] = gradtx.MultiSteps(gradtx.adam(0.1), 2, True, gradtx.skip_not_finite)

SHAPES = [(256, 384), (3, 3, 64, 128), (99,)] * 3


def ceiling(name):
    older, newer = MEASURED.get(name, (0, 0))
    return max(CEILING, MARGIN + (older if jax.__version_info__ < (0, 11) else newer))


def share_of_temporaries(tx, dtype):
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in SHAPES]
    donating = jax.jit(functools.partial(step, tx), donate_argnums=(0, 1))
    compiled = donating.lower(params, jax.eval_shape(tx.init, params), params).compile(AS_SHIPPED)
    size = sum(p.size * p.dtype.itemsize for p in params)
    return compiled.memory_analysis().temp_size_in_bytes / size


@pytest.mark.parametrize("name", [case(k, k, quick=k in QUICK or k in RECIPES) for k in CASES])
def test_float32(name):
    assert share_of_temporaries(CASES[name], jnp.float32) < ceiling(name)


@pytest.mark.parametrize("name", RECIPES)
def test_bfloat16(name):
    assert share_of_temporaries(CASES[name], jnp.bfloat16) < CEILING


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", RECIPES)
def test_complex(name):
    assert share_of_temporaries(CASES[name], jnp.complex64) < CEILING
