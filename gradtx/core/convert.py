"""Moving a state between the forms that `quantize_state` and `shard_state` store it in."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.core.layout import Layout
from gradtx.core.state import State, as_state, unpack
from gradtx.core.storage import is_record, plain, stored_like
from gradtx.core.transformation import GradientTransformation
from gradtx.tree import PyTree

# Explicit axes need a jit, or a mesh that is set.
_stored_like = jax.jit(stored_like)


def convert_state(tx: GradientTransformation, state: State, params: PyTree) -> State:
    """A state with the form and the sharding that `tx.init(params)` has, and the values of `state`.

    That may have been saved on another mesh, or with or without `quantize_state` and `shard_state`.

    >>> params, tx = jnp.ones((64, 64)), gradtx.adam(1e-3)
    >>> small = gradtx.convert_state(gradtx.quantize_state(tx), tx.init(params), params)
    >>> small["scale_by_adam"]["mu"]["block_codes"].dtype
    dtype('int8')
    """
    state = as_state(state, "convert_state")
    unpack(tx, state.links)
    fresh = Layout(tx.init(params))
    given = fresh.view(state, "convert_state: the state")
    shapes = Layout(jax.eval_shape(plain, fresh.tree)).leaves
    converted = {}
    for i, like in enumerate(fresh.leaves):
        if like is None and given[i] is None:
            continue
        x = None if given[i] is None else plain(given[i])
        has, needs = (None if y is None else jnp.shape(y) for y in (x, shapes[i]))
        if has != needs:
            where = fresh.describe(i).replace("params", "state", 1)
            raise ValueError(
                f"convert_state: {where} has shape {has}, but {tx.name} needs {needs}."
            )
        converted[i] = placed_like(x, like)
    return fresh.build(converted)


def placed_like(x: Any, like: PyTree) -> PyTree:
    """x in a buffer of its own, with the form, types and sharding of a stored array or record."""
    if is_record(like):
        # By way of a replica, since x may lie on another mesh.
        model = jax.tree.leaves(like)[0]
        whole = jax.NamedSharding(model.sharding.mesh, jax.P()) if _is_on_mesh(model) else None
        x = _stored_like(jax.device_put(x, whole), like)
        return jax.tree.map(placed_like, x, like)
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        raw = jax.random.key_data(x) if getattr(x, "dtype", None) == like.dtype else x
        raw = placed_like(raw, jax.random.key_data(like))
        return jax.random.wrap_key_data(raw, impl=jax.random.key_impl(like))
    if not like.committed:
        # Tying this array to a device would keep the user's `jit` from moving it.
        return jnp.asarray(np.array(x, like.dtype))
    copy = jnp.array if isinstance(x, jax.Array) else np.array
    return jax.device_put(copy(x, like.dtype), like.sharding)


def _is_on_mesh(x: jax.Array) -> bool:
    return isinstance(x.sharding, jax.NamedSharding)
