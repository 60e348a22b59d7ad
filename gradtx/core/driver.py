"""`init` and `update` for any link: from the user's pytrees to clean leaves, and back."""

import difflib
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.constants import show_constants
from gradtx.core.gradients import Gradients
from gradtx.core.layout import Layout
from gradtx.core.link import Link, first_node
from gradtx.core.parts import NeedsDense, Shards
from gradtx.core.placement import Placement
from gradtx.core.reach import find_steps, reach, unread
from gradtx.core.rounding import Unrounded, start_unrounded
from gradtx.core.scope import Leaves, Scope
from gradtx.core.state import State, pack, unpack
from gradtx.core.storage import unpadded
from gradtx.numerics import cast, increment, is_narrow, reread, working_dtype
from gradtx.numerics.shards import varying
from gradtx.tree import PyTree


# A state that reads no parameter still belongs on their devices.
@jax.jit(keep_unused=True)
def init(tx: Link, params: PyTree) -> State:
    tx, params = show_constants((tx, params))
    layout = Layout(params)
    for i, leaf in enumerate(layout.leaves):
        if hasattr(leaf, "shape") and not isinstance(leaf, jax.Array):
            raise TypeError(
                f"{tx.name}: {layout.describe(i)} is a {type(leaf).__name__}, not a JAX or NumPy "
                "array. For a state's shapes alone, use jax.eval_shape(tx.init, params)."
            )
    scope = Scope.of_params(tx.name, layout)
    scope = scope.replace(shards=Shards({i: varying(p) for i, p in layout.floats.items()}))
    links = reach(tx, scope)
    node = first_node(tx, scope.only(scope.members - unread(links)))
    steps = find_steps(tx, node, links, scope)
    placement = Placement(links, scope)
    unrounded = placement.unrounded(start_unrounded(steps, scope))
    return State(scope.count, pack(tx, placement.node(tx, node)), unrounded)


def plain_update(
    tx: Link, grads: PyTree, state: State, params: PyTree, extra: Mapping[str, Any]
) -> tuple[PyTree, State]:
    tx, grads, state, params, extra = show_constants((tx, grads, state, params, extra))
    _check_keywords(tx, extra)
    layout = Layout(grads if params is None else params)
    floats = None if params is None else layout.floats
    claimed = frozenset(name for link in tx.walk() for name in link.extra_args)
    count = cast(state.count, jnp.int32)
    scope = Scope(tx.name, layout, frozenset(), floats, count, extra=extra, claimed=claimed)
    given = layout.view(grads, f"{tx.name}: the gradient")
    dense: frozenset[int] = frozenset()
    while True:
        try:
            return _step(tx, Gradients(given, dense, tx, scope), unpadded(state), scope)
        except NeedsDense as refusal:
            dense |= refusal.positions


def _step(tx: Link, gradients: Gradients, state: State, scope: Scope) -> tuple[PyTree, State]:
    raw, floats = gradients.raw, scope.params
    scope = scope.replace(members=frozenset(raw), rows=gradients.rows, shards=gradients.shards)
    links, node = reach(tx, scope), unpack(tx, state.links)
    for link, leaves in links:
        if not link.takes_rows and (sparse := leaves.intersection(scope.rows)):
            raise NeedsDense(sparse)
    unrounded, placement = Unrounded(state.unrounded, scope), Placement(links, scope)
    dtypes = _param_dtypes(raw, find_steps(tx, node, links, scope), unrounded, scope)
    scope = scope.replace(dtypes={i: (raw[i].dtype, dtype) for i, dtype in dtypes.items()})
    scope = scope.only(scope.members - unread(links))
    if floats is not None:
        floats = placement.inputs(floats)
        is_exact = any(link.exact_params for link in tx.walk())
        scope = scope.replace(params=unrounded.exact(floats) if is_exact else floats)

    def working(leaves: Leaves) -> Leaves:
        leaves = placement.inputs(scope.select(leaves))
        return {i: _in_working_type(g, dtypes[i]) for i, g in leaves.items()}

    scope = scope.replace(given=working(raw))
    node = tx.advance(scope.given, node, scope)
    again = raw if tx.inert else {i: reread(g) for i, g in scope.select(raw).items()}
    steps = tx.emit(working(again), node, scope.replace(final=True))

    raw = gradients.without_examples(steps)
    moves, sums = unrounded.add(steps, floats)
    updates = {i: cast(step, dtypes[i]) for i, step in steps.items() if i not in moves} | moves
    frozen = {i: jnp.zeros_like(g, dtypes[i]) for i, g in raw.items() if i not in updates}
    links_state = pack(tx, placement.node(tx, node))
    new_state = State(increment(scope.count), links_state, placement.unrounded(sums))
    return gradients.as_given(placement.updates(updates) | frozen), new_state


update = jax.jit(plain_update)
inlined_update = jax.jit(plain_update, inline=True)
"""For use inside a `jit`, which is slow to compile a call with thousands of operands."""


def _in_working_type(g: Array, param_dtype: np.dtype) -> Array:
    """Links widen 16-bit gradients themselves: a copy widened here would need a buffer."""
    working = working_dtype(param_dtype)
    return cast(g, g.dtype if working_dtype(g.dtype) == working else working)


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
