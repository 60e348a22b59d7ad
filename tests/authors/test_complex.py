"""A complex parameter moves as torch moves the pair of its parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx
from tests.authors import problem
from tests.authors.runs import RECORDED, warmed
from tests.support import assert_close


@pytest.mark.usefixtures("x64")
def test_split_adam_on_the_conjugate_gradient_is_adam_on_the_parts():
    tx = gradtx.chain(gradtx.conjugate(), gradtx.split_real_and_imaginary(gradtx.adam(warmed(0.1))))
    # The problem's elements do not interact, so the first 26 can be paired up.
    start, curvatures, targets = (
        x[..., :26] for x in (problem.START, problem.CURVATURES, problem.TARGETS)
    )

    def parts(z):
        return jnp.concatenate([z.real, z.imag])

    def step(carry, batch):
        z, state = carry
        updates, state = tx.update(jax.grad(lambda z: problem.loss(parts(z), *batch))(z), state, z)
        return (z + updates, state), None

    def run(z):
        return parts(jax.lax.scan(step, (z, tx.init(z)), (curvatures, targets))[0][0])

    end, expected = jax.jit(run)(start[:13] + 1j * start[13:]), RECORDED["Adam"][str(problem.STEPS)]
    assert_close(end - start, np.array(expected[:26]), rtol=1e-6, atol=1e-12)
