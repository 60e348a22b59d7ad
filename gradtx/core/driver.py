"""`init` and `update` for any link: from the user's pytrees to clean leaves, and back."""

import difflib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.constants import show_constants
from gradtx.core.layout import Layout, View
from gradtx.core.leaves import is_float, is_float0, misfit
from gradtx.core.link import Link, first_node
from gradtx.core.reach import find_steps, reach, unread
from gradtx.core.rounding import Unrounded, start_unrounded
from gradtx.core.scope import Leaves, Scope
from gradtx.core.state import State, pack, unpack
from gradtx.numerics import cast, increment, is_narrow, reread, working_dtype
from gradtx.tree import PyTree

_reread = jax.jit(reread)


@jax.jit
def init(tx: Link, params: PyTree) -> State:
    layout = Layout(show_constants(params))
    for i, leaf in enumerate(layout.leaves):
        if hasattr(leaf, "shape") and not isinstance(leaf, jax.Array):
            raise TypeError(
                f"{tx.name}: {layout.describe(i)} is a {type(leaf).__name__}, not a JAX or NumPy "
                "array. For a state's shapes alone, use jax.eval_shape(tx.init, params)."
            )
    floats = _float_leaves(layout)
    scope = Scope(tx.name, layout, frozenset(floats), floats, jnp.zeros((), jnp.int32))
    links = reach(tx, scope)
    node = first_node(tx, scope.only(scope.members - unread(links)))
    steps = find_steps(tx, node, links, scope)
    return State(scope.count, pack(tx, node), start_unrounded(steps, scope))


def _update(
    tx: Link, grads: PyTree, state: State, params: PyTree, extra: Mapping[str, Any]
) -> tuple[PyTree, State]:
    grads, params, extra = show_constants((grads, params, extra))
    _check_keywords(tx, extra)
    layout = Layout(grads if params is None else params)
    floats = None if params is None else _float_leaves(layout)
    scope = Scope(tx.name, layout, frozenset(), floats, cast(state.count, jnp.int32), extra=extra)
    given = layout.view(grads, f"{tx.name}: the gradient")
    per_example = any(link.per_example for link in tx.walk())
    raw, held = _sort_gradients(given, scope, per_example)
    claimed = frozenset(name for link in tx.walk() for name in link.extra_args)
    scope = scope.replace(members=frozenset(raw), claimed=claimed)
    links, node = reach(tx, scope), unpack(tx, state.links)
    unrounded = Unrounded(state.unrounded, scope)
    dtypes = _param_dtypes(raw, find_steps(tx, node, links, scope), unrounded, scope)
    scope = scope.replace(dtypes={i: (raw[i].dtype, dtype) for i, dtype in dtypes.items()})
    scope = scope.only(scope.members - unread(links))
    if floats is not None and any(link.exact_params for link in tx.walk()):
        scope = scope.replace(params=unrounded.exact(floats))

    def working(leaves: Leaves) -> Leaves:
        return {i: _in_working_type(g, dtypes[i]) for i, g in scope.select(leaves).items()}

    scope = scope.replace(given=working(raw))
    node = tx.advance(scope.given, node, scope)
    again = raw if tx.inert else {i: _reread(g) for i, g in scope.select(raw).items()}
    steps = tx.emit(working(again), node, scope.replace(final=True))

    if per_example:
        raw = _without_examples(raw, steps, scope)
    moves, sums = unrounded.add(steps, floats)
    updates = {i: cast(step, dtypes[i]) for i, step in steps.items() if i not in moves} | moves
    frozen = {i: jnp.zeros_like(g, dtypes[i]) for i, g in raw.items() if i not in updates}
    new_state = State(increment(scope.count), pack(tx, node), sums)
    return given.replace(updates | frozen | held), new_state


update = jax.jit(_update)


def uncompiled_update(*args: Any) -> tuple[PyTree, State]:
    """`update`, traced anew at each call."""
    return _update(*jax.tree.map(lambda x: x if is_float0(x) else jnp.asarray(x), args))


def _in_working_type(g: Array, param_dtype: np.dtype) -> Array:
    """Links widen 16-bit gradients themselves: a copy widened here would need a buffer."""
    working = working_dtype(param_dtype)
    return cast(g, g.dtype if working_dtype(g.dtype) == working else working)


def _float_leaves(layout: Layout) -> Leaves:
    return {i: leaf for i, leaf in enumerate(layout.leaves) if is_float(leaf)}


def _without_examples(raw: Leaves, steps: Leaves, scope: Scope) -> Leaves:
    for i, step in steps.items():
        if step.shape != raw[i].shape[1:]:
            raise scope.error(
                f"{scope.layout.describe(i)} has a gradient for each example, but no link that "
                "aggregates them reaches it."
            )
    return {i: g[0] for i, g in raw.items()}


def _sort_gradients(given: View, scope: Scope, per_example: bool) -> tuple[Leaves, Leaves]:
    """The gradients that take part in the step, and zero updates for integer leaves."""
    raw, held = {}, {}
    for i, leaf in enumerate(scope.layout.leaves):
        if (g := given[i]) is None:
            continue
        param = None if scope.params is None else leaf
        problem = misfit(g, param, per_example)
        if scope.params is not None and param is None:
            problem = "is an array, but the parameter is None."
        elif not problem and param is None and not (is_float(g) or is_float0(g) or g.weak_type):
            problem = (
                f"is {g.dtype}. Make it a float, or pass the params so that its type is known."
            )
        if problem:
            raise scope.error(f"the gradient of {scope.layout.describe(i)} {problem}")
        if is_float(g):
            raw[i] = g
        elif not is_float0(g) and (param is None or is_float(param)):
            raw[i] = g.astype(float)
        else:
            # Adding False keeps any type, whichever library applies the update.
            dtype = getattr(param, "dtype", bool)
            shape = g.shape[per_example:]
            held[i] = jnp.zeros(shape, dtype if jnp.issubdtype(dtype, jnp.integer) else bool)
    return raw, held


def _param_dtypes(
    raw: Leaves, stepped: frozenset[int], unrounded: Unrounded, scope: Scope
) -> dict[int, np.dtype]:
    """Each parameter's type, which its update will have. Without params, the state tells."""
    dtypes = {}
    for i, g in raw.items():
        narrow = unrounded.dtype(i)
        if scope.params is None:
            dtypes[i] = narrow or (working_dtype(g.dtype) if i in stepped else g.dtype)
            continue
        dtypes[i] = scope.params[i].dtype
        if narrow is None and i in stepped and is_narrow(dtypes[i]):
            raise scope.error(
                f"{scope.layout.describe(i)} is {dtypes[i]}, but was not at init, so its small "
                "steps would be lost. Cast the params before calling init."
            )
    return dtypes


def _check_keywords(tx: Link, extra: Mapping[str, Any]) -> None:
    links = list(tx.walk())
    known = ["params", *(name for link in links for name in link.extra_args)]
    for name in extra:
        if not any(link.takes(name) for link in links):
            close = difflib.get_close_matches(name, known, n=1)
            advice = f" Did you mean {close[0]!r}?" if close else ""
            raise TypeError(f"{tx.name}: no link takes the argument {name!r} of update.{advice}")
    for link in links:
        for name in link.extra_args:
            if name not in extra:
                raise TypeError(f"{tx.name}: {link.name} needs update(..., {name}=...).")
