"""Steering how XLA passes shardings from array to array, on Auto mesh axes."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.interpreters import ad, mlir
from jaxlib.mlir.dialects import sdy

from gradtx.backend.lowering import identity


def _barrier(name: str, direction: Any) -> Callable[[Array], Array]:
    primitive = identity(name)

    def lowering(_: Any, x: Any) -> list[Any]:
        # The older partitioner has no such barrier.
        uses_shardy = jax.config.values.get("jax_use_shardy_partitioner", True)
        return [sdy.propagation_barrier(x, direction) if uses_shardy else x]

    mlir.register_lowering(primitive, lowering)
    ad.primitive_jvps[primitive] = lambda xs, tangents: (primitive.bind(*xs), tangents[0])
    return primitive.bind


passing_forward = _barrier("passing_forward", sdy.PropagationDirection.FORWARD)
"""x, whose readers may take its sharding, but do not affect it."""
_passing_backward = _barrier("passing_backward", sdy.PropagationDirection.BACKWARD)


def split_like(x: Array, other: Any) -> Array:
    """x with another array's sharding on Auto axes, which x's own does not affect."""
    x = _passing_backward(x)
    if not isinstance(other, Array) or other.shape != x.shape:
        return x
    return following(passing_forward(other), x)


def following(other: Array, x: Any) -> Array:
    """x, as a function of an array of its shape, so that XLA shards it alike."""
    # XLA for GPUs would drop that array before it looks at shardings, if it saw the constant.
    never = lax.optimization_barrier(np.False_)
    other = other if jnp.iscomplexobj(x) else other.real
    return jnp.where(never, lax.stop_gradient(other).astype(x.dtype), x)
