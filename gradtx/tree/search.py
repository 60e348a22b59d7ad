"""Finding a value in a state by its name."""

from collections.abc import Callable, Iterator
from typing import Any

import jax

from gradtx.tree.types import PyTree


def get(
    tree: PyTree, key: str, default: Any = None, filtering: Callable[[Any, Any], bool] | None = None
) -> Any:
    """The one subtree that a dict or a named tuple holds under `key`, or `default` if none does.

    `filtering(path, value)` chooses between several. Without that, they are a `KeyError`.
    """
    found = [(p, x) for p, x in _named(tree, key, ()) if filtering is None or filtering(p, x)]
    if len(found) > 1:
        places = [jax.tree_util.keystr(path) for path, _ in found]
        raise KeyError(f"{key!r} is in several places: {places}.")
    return found[0][1] if found else default


def _named(node: Any, key: str, path: tuple[Any, ...]) -> Iterator[tuple[Any, Any]]:
    for keys, child in jax.tree.leaves_with_path(node, lambda x: x is not node):
        if not keys:
            return
        # A link may be named after its one slot, as `trace` is.
        wraps = isinstance(child, dict) and list(child) == [key]
        if jax.tree_util.keystr(keys, simple=True) == key and not wraps:
            yield (*path, *keys), child
        else:
            yield from _named(child, key, (*path, *keys))
