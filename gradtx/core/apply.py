"""Adding updates to params."""

import jax
from jax import Array

from gradtx.backend.cpu import after
from gradtx.core.trees.layout import Layout, Leaves
from gradtx.core.trees.leaves import hide_constants, is_float0, mismatch, show_constants
from gradtx.pytrees import PyTree, flatten
from gradtx.pytrees.sparse import added, is_sparse


def apply_updates(params: PyTree, updates: PyTree) -> PyTree:
    """Adds the updates to the params.

    Args:
        params: The params. Leaves that are not arrays stay as they are.
        updates: What `update` returned. A leaf whose update is `None` stays as it is.

    Returns:
        params + updates, in the params' dtypes.

    Examples:
        >>> params = {"w": jnp.ones(2), "name": "net"}
        >>> gradtx.apply_updates(params, {"w": jnp.ones(2), "name": None})
        {'name': 'net', 'w': Array([2., 2.], dtype=float32)}
    """
    return with_leaves(params, _compiled(*hide_constants((params, updates))))


def applied_after(updates: Leaves, readers: list[Array]) -> Leaves:
    """The same updates, which wait for numbers that are computed from the old params."""
    return {i: after(u, *readers) for i, u in updates.items()}


def with_leaves(params: PyTree, changed: Leaves) -> PyTree:
    leaves, treedef = flatten(params, lambda x: x is None)
    return treedef.unflatten(changed.get(i, leaf) for i, leaf in enumerate(leaves))


@jax.jit
def _compiled(params: PyTree, updates: PyTree) -> Leaves:
    return changed_leaves(*show_constants((params, updates)))


def changed_leaves(params: PyTree, updates: PyTree) -> Leaves:
    """The new value of each parameter that has an update."""
    layout = Layout(params, is_leaf=lambda _: False)
    given = layout.view(updates, "apply_updates: the update")
    changed = {}
    for i, param in enumerate(layout.leaves):
        if param is None or (update := given[i]) is None:
            continue
        if is_sparse(update):
            try:
                changed[i] = added(param, update)
            except ValueError as error:
                raise ValueError(
                    f"apply_updates: the update of {layout.describe(i)} {error}"
                ) from None
            continue
        if problem := mismatch(update, param):
            raise ValueError(f"apply_updates: the update of {layout.describe(i)} {problem}")
        if not is_float0(update) and update.dtype != bool:
            changed[i] = _add(param, update)
    return changed


@jax.jit
def _add(param: Array, update: Array) -> Array:
    with jax.numpy_dtype_promotion("standard"):
        return (param + update).astype(param.dtype)
