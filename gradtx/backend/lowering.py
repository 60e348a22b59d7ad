"""Operations that return their input, and lower to a hint for one platform's compiler."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad, batching, mlir

Lowering = Callable[[Array], Array]


def extend() -> Any:
    """`jax.extend`, which is loaded at its first use, since it is slow to import."""
    import jax.extend

    return jax.extend


def identity(name: str, default: Lowering = lambda x: x, **platforms: Lowering) -> Any:
    # `lax.platform_dependent` would do, but takes JAX 0.10 two conditionals for each array.
    primitive = type(jax.lax.add_p)(name)  # `Primitive`, without loading `extend`
    primitive.def_impl(jnp.asarray)
    primitive.def_abstract_eval(lambda x: x)
    batching.defvectorized(primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(default, False))
    for platform, lowering in platforms.items():
        mlir.register_lowering(primitive, mlir.lower_fun(lowering, False), platform=platform)
    # A differentiated step keeps its intermediates anyway, and gains from sharing them.
    ad.primitive_jvps[primitive] = lambda primals, tangents: (primals[0], tangents[0])
    ad.primitive_transposes[primitive] = lambda cotangent, _: [cotangent]
    return primitive
