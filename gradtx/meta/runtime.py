"""Checks that hold under `jit`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def require(result: list[Array], found: Array, limit: float, problem: str) -> list[Array]:
    """`result`, which cannot be computed without the check that `found` is within `limit`."""

    def check(found: np.ndarray) -> np.ndarray:
        if not (math.isfinite(worst := float(np.max(found, initial=0))) and worst <= limit):
            raise FloatingPointError(problem.format(found=worst, limit=limit))
        return np.ones(found.shape, bool)

    flag = jax.ShapeDtypeStruct((), bool)
    passed = jax.pure_callback(check, flag, found.astype(jnp.float32), vmap_method="expand_dims")
    return [jnp.where(passed, x, jnp.nan) for x in result]
