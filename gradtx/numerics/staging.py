"""Identities that steer what XLA stores and orders, and what JAX differentiates."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradtx.numerics.shards import may_be_split

_SMALL_LEAF = 16_384


def is_large(x: Array) -> bool:
    """Whether x's memory traffic costs more than its kernels. A symbolic size counts as small."""
    return isinstance(x.size, int) and x.size > _SMALL_LEAF


@jax.custom_jvp
def straight_through(value: Array, surrogate: Array) -> Array:
    """`value`, with the derivatives of `surrogate`, which is computed only for their sake."""
    return value


@straight_through.defjvp
def _straight_through_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
    # Plain operations, because the gradient of a `scan` forgets the custom rules inside it.
    value, surrogate = primals
    nothing = jnp.where(jnp.isfinite(surrogate), surrogate - lax.stop_gradient(surrogate), 0)
    return lax.stop_gradient(value) + nothing, tangents[1]


def reread(x: Any) -> Any:
    """x, as a value that XLA for CPUs cannot match with earlier work.

    That compiler stores a subexpression that two kernels share in a buffer of its own. Whatever is
    computed from `reread(x)` is computed afresh, inside the kernel that needs it. On other devices
    this does nothing: there one kernel can write several arrays, and a barrier would split it.
    """
    return jax.tree.map(_reread_p.bind, x)


# `lax.platform_dependent` would do, but takes JAX 0.10 two conditionals for each array.
_reread_p = Primitive("reread")
_reread_p.def_impl(jnp.asarray)
_reread_p.def_abstract_eval(lambda x: x)
batching.defvectorized(_reread_p)
mlir.register_lowering(_reread_p, lambda _, x: [x])
mlir.register_lowering(_reread_p, mlir.lower_fun(lax.optimization_barrier, False), platform="cpu")
# A differentiated step keeps its intermediates anyway, and gains from sharing them.
ad.primitive_jvps[_reread_p] = lambda primals, tangents: (primals[0], tangents[0])
ad.primitive_transposes[_reread_p] = lambda cotangent, _: [cotangent]


def refuse_derivatives(x: Any, reason: str) -> Any:
    """x, which raises an error if anything that it depends on is being differentiated."""

    def refuse(*_: Any) -> Any:
        raise TypeError(reason)

    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(refuse)
    return identity(x)


def after(x: Array, *others: Array) -> Array:
    """x, computed only once `others` are.

    XLA then overwrites x's slot after its last reader, and need not copy the old value first.
    """
    return jnp.where(functools.reduce(jnp.logical_or, map(false_after, others)), 0, x)


@jax.jit
def false_after(x: Array) -> Array:
    """False, which XLA cannot know before it has x. A large x is not read in full for that."""
    x = x.ravel()[0] if is_large(x) and not may_be_split(x) else x
    # Not a comparison with 0, which XLA can answer for a square or a maximum.
    return (x.real < 1) & (x.real > 2)


@jax.custom_batching.custom_vmap
def _in_any_lane(flag: Array) -> Array:
    return flag


_in_any_lane.def_vmap(lambda _size, _batched, flag: (_in_any_lane(flag.any()), False))


def computed_if(flag: Array, compute: Callable[[], Any], otherwise: Any) -> Any:
    """`compute()` if `flag`. Unlike `lax.cond`, it skips needless work under `vmap` too."""

    def chosen() -> Any:
        return jax.tree.map(functools.partial(jnp.where, flag), compute(), otherwise)

    return lax.cond(_in_any_lane(flag), chosen, lambda: otherwise)
