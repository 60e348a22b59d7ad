"""Moving a state between the forms that `quantize_state` and `shard_state` store it in."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx.core.layout import Layout
from gradtx.core.state import State, as_state, unpack
from gradtx.core.storage import plain, stored_like
from gradtx.core.transformation import GradientTransformation
from gradtx.tree import PyTree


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
    whole = jax.tree.leaves(like)[0].sharding
    whole = whole.update(spec=jax.P()) if isinstance(whole, jax.NamedSharding) else whole
    shardings = jax.tree.map(lambda y: y.sharding, like)
    return jax.device_put(_stored_like(jax.device_put(x, whole), like), shardings, may_alias=False)


_stored_like = jax.jit(stored_like)
