"""Letting XLA pass a sharding through an array in one direction only. JAX has no name for this."""

from collections.abc import Callable
from typing import Any

from jax import Array
from jax.interpreters import ad, mlir
from jaxlib.mlir.dialects import sdy

from gradtx.backend.lowering import identity


def _barrier(name: str, direction: Any) -> Callable[[Array], Array]:
    primitive = identity(name)
    mlir.register_lowering(primitive, lambda _, x: [sdy.propagation_barrier(x, direction)])
    ad.primitive_jvps[primitive] = lambda xs, tangents: (primitive.bind(*xs), tangents[0])
    return primitive.bind


passing_forward = _barrier("passing_forward", sdy.PropagationDirection.FORWARD)
"""x, whose readers may take its sharding, but do not affect it."""
passing_backward = _barrier("passing_backward", sdy.PropagationDirection.BACKWARD)
"""x, which may take its readers' sharding, but does not affect it."""
