"""Mapping a function over the parts of a state that are shaped like the params."""

from collections.abc import Callable
from typing import Any

import jax

from gradtx.core.state import as_state, is_state
from gradtx.core.storage.records import plain, stored_like
from gradtx.core.trees.layout import Layout, is_one_array
from gradtx.pytrees import PyTree
from gradtx.typing import OptState


@jax.tree_util.register_static
class _Params:
    """A tree without leaves. Wherever `init` puts it, the state has a tree like the params."""


def map_params(
    initable: Any,
    f: Callable[..., Any],
    state: OptState,
    /,
    *rest: PyTree,
    transform_non_params: Callable[[Any], Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> OptState:
    """Applies a function to each array of a state that belongs to a parameter.

    That includes master weights, and slots that are quantized or padded. Such a slot is decoded for
    `f`. If `f` returns an array, that is encoded again. Any other result, such as a sharding, goes
    to each of the slot's stored arrays.

    Args:
        initable: The transformation, or its `init`.
        f: A function of an array from the state, and of that parameter's leaf in each of `rest`.
        state: The state, or its shapes from `jax.eval_shape`.
        *rest: Trees like the params.
        transform_non_params: A function for the state's other arrays, such as its count.
        is_leaf: Says where to stop inside the trees, as for `jax.tree.map`.

    Returns:
        A tree like the state.

    Examples:
        >>> tx, params = gradtx.adam(1e-3), {"w": jnp.ones(8, jnp.bfloat16)}
        >>> specs = gradtx.tree_map_params(
        ...     tx,
        ...     lambda _, spec: spec,
        ...     jax.eval_shape(tx.init, params),
        ...     {"w": jax.P("x")},
        ...     transform_non_params=lambda _: jax.P(),
        ... )
        >>> specs.unrounded["bfloat16"]["w"] == specs.mu["w"] == jax.P("x")
        True
    """

    def one(x: Any, *others: Any) -> Any:
        if x is None or not is_one_array(x):
            return f(x, *others) if x is not None or (is_leaf and is_leaf(x)) else None
        is_abstract = not all(hasattr(array, "__array__") for array in x.values())
        result = f(jax.eval_shape(plain, x) if is_abstract else plain(x), *others)
        if isinstance(result, jax.ShapeDtypeStruct):
            return jax.tree.map(lambda array: array.update(sharding=result.sharding), x)
        if isinstance(result, jax.Array):
            return jax.tree.map(_beside, stored_like(result, x), dict.fromkeys(x, result))
        return dict.fromkeys(x, result)

    def is_one(x: Any) -> bool:
        return x is None or is_one_array(x) or bool(is_leaf and is_leaf(x))

    def over_params(tree: PyTree) -> PyTree:
        layout = Layout(tree, is_one)
        others = [_matched(layout, other) for other in rest]
        return layout.treedef.unflatten(map(one, layout.leaves, *others))

    def visit(template: Any, node: Any) -> Any:
        if isinstance(template, _Params):
            return over_params(node)
        if is_state(template):
            masters = dict.fromkeys(as_state(node, "tree_map_params").unrounded, _Params())
            template = template._replace(unrounded=masters)
        steps, treedef = jax.tree.flatten_with_path(node, lambda x: x is not node)
        if steps and not steps[0][0]:
            return transform_non_params(node) if transform_non_params else node
        known = jax.tree.leaves_with_path(template, lambda x: x is not template)
        known_by_name = {_name(step): child for step, child in known}
        children = [visit(known_by_name.get(_name(step)), child) for step, child in steps]
        return treedef.unflatten(children)  # type: ignore[attr-defined]

    return visit(getattr(initable, "init", initable)(_Params()), state)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True)


def _matched(layout: Layout, other: PyTree) -> list[Any]:
    """What a tree has at each leaf. It may lack the boxes that Flax puts around a state's."""
    try:
        return layout.treedef.flatten_up_to(other)
    except ValueError:
        view = layout.view(other, "tree_map_params: a tree in rest")
        return [view[i] for i in range(len(layout.leaves))]


def _beside(stored: jax.Array, result: jax.Array) -> jax.Array:
    """An encoded array, on the devices where `f` has put the decoded one."""
    is_placed = not isinstance(result, jax.core.Tracer) and result.committed
    return jax.device_put(stored, result.sharding) if is_placed else stored
