"""Carrying a state over to params in which leaves have been unfrozen, added or resized."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gradtx.combinators.counts import count_per_leaf
from gradtx.core.driver import first_context
from gradtx.core.entries import entries
from gradtx.core.paired import trained_half
from gradtx.core.plan import Plan
from gradtx.core.rule import Rule
from gradtx.core.state import State, as_state, counts, pack, unpack
from gradtx.core.storage.records import plain
from gradtx.core.storage.vectors import SORTED, UNKNOWN_ORDER, is_sorted
from gradtx.core.transformation import Foreign, GradientTransformation
from gradtx.core.trees.layout import Layout, Path
from gradtx.core.trees.leaves import hide_constants, show_constants
from gradtx.interop.convert import convert_state
from gradtx.interop.ordering import VECTORS
from gradtx.typing import OptState, Params


def transfer_state(tx: GradientTransformation, state: OptState, params: Params) -> State:
    """Carries a state over to params in which leaves have been unfrozen, added, removed or resized.

    Leaves are matched by path. The counts go on, and so do the slots of each leaf that had some.

    A leaf that had none starts as in a new run. For that, `tx` must have `count_per_leaf` around
    the links that keep slots, which gives that leaf its own bias correction.

    A resized leaf keeps its slots where the old and the new shape overlap, from index 0. New
    elements get no momentum, and the mean of the old second moments, so their first steps are of
    the usual size. If a slot is not elementwise, as in Shampoo, the whole leaf starts anew.

    Args:
        tx: The optimizer to go on with. It may have links that the old one lacked.
        state: The old state.
        params: The params as they are now.

    Returns:
        The state for `tx`.

    Examples:
        >>> old, params = gradtx.adam(0.1), {"body": 1.0}
        >>> _, state = old.update(params, old.init(params))
        >>> tx, params = gradtx.count_per_leaf(old), {"body": 1.0, "head": 1.0}
        >>> gradtx.transfer_state(tx, state, params).steps.tolist()
        [1, 0]
    """
    state, start = plain(as_state(state, "transfer_state")), plain(tx.init(params))
    root = first_context(tx, show_constants(hide_constants(trained_half(tx, params)))).plan
    root.name = "transfer_state"
    fresh = {p: x for p, x in root.entries(unpack(root, start.links)).items() if x is not None}
    old = _old_entries(root, state.links)
    anew = {path for plan in fresh for path in _starting_anew(plan, old.get(plan), fresh[plan])}

    new = {plan: _carried_entry(plan, old.get(plan), entry, anew) for plan, entry in fresh.items()}
    at = counts(root, State(state.count, pack(new), {}))
    for plan in fresh:
        if name := VECTORS.get(type(plan.tx)):
            new[plan] = new[plan] | {
                name: _vector(plan, name, old, fresh[plan][name], anew, at[plan])
            }
        elif np.asarray(state.count) and _slot_paths(plan, fresh[plan]) & anew:
            _require_own_counts(plan, min(_slot_paths(plan, fresh[plan]) & anew))
    masters = _carried(state.unrounded, start.unrounded)
    return convert_state(tx, State(state.count, pack(new), masters), params)


def _old_entries(root: Plan, links: Mapping[str, Any]) -> dict[Plan, Any]:
    plans, found = {plan.key: plan for plan in root.walk() if plan.key}, {}
    for path, entry in entries(links):
        if path in plans:
            found[plans[path]] = entry
        elif any(np.size(x) > 1 for x in jax.tree.leaves(entry)):
            known = ["/".join(key) for key in plans]
            raise root.error(
                f"the entry {'/'.join(path)!r} would be lost, since tx has only {known}."
            )
    return found


def _by_path(tree: Any) -> dict[Path, Any]:
    layout = Layout(tree)
    return {path: x for path, x in zip(layout.paths, layout.leaves, strict=True) if x is not None}


def _slots(plan: Plan) -> dict[str, Any]:
    return plan.tx.slots() if isinstance(plan.tx, Rule) else {}


def _slot_paths(plan: Plan, entry: Any) -> set[Path]:
    return {path for name in _slots(plan) for path in _by_path(entry[name])}


def _starting_anew(plan: Plan, old: Any, fresh: Any) -> set[Path]:
    """The leaves for which a rule has no slot that it can go on with."""
    if isinstance(plan.tx, Foreign) or plan.layout is not plan.ancestors()[0].layout:
        shapes = [{k: np.shape(x) for k, x in _by_path(each).items()} for each in (old, fresh)]
        if shapes[0] != shapes[1]:
            raise plan.ancestors()[0].error(f"the state of {plan.tx.name} has no slots by leaf.")
    anew = set()
    for name, slot in _slots(plan).items():
        before = _by_path((old or {}).get(name))
        for path, x in _by_path(fresh[name]).items():
            fits = path in before and np.ndim(before[path]) == x.ndim
            if not fits or (slot.like and np.shape(before[path]) != x.shape):
                anew.add(path)
    return anew


def _carried_entry(plan: Plan, old: Any, fresh: Any, anew: set[Path]) -> Any:
    if old is None or not isinstance(fresh, dict):
        return _carried(old, fresh)
    new = {name: _carried(old.get(name), x) for name, x in fresh.items()}
    for name, slot in _slots(plan).items():
        new[name] = _carried(old.get(name), fresh[name], anew, slot.real and not slot.is_exact)
    return new


def _carried(old: Any, fresh: Any, anew: Any = (), is_second_moment: bool = False) -> Any:
    """`fresh`, with whatever `old` has at the same paths."""
    before, layout = _by_path(old), Layout(fresh)

    def carried(x: Any, like: Any) -> Any:
        if np.shape(x) == like.shape:
            return x
        if np.ndim(x) != like.ndim or not np.size(x):
            return like
        x = np.asarray(x)
        result = np.full(like.shape, x.mean(), like.dtype) if is_second_moment else np.array(like)
        overlap = tuple(map(slice, np.minimum(x.shape, like.shape)))
        result[overlap] = x[overlap]
        return result

    pairs = enumerate(zip(layout.paths, layout.leaves, strict=True))
    kept = {i: (path, x) for i, (path, x) in pairs if x is not None and path not in anew}
    return layout.replace({i: carried(before[k], x) for i, (k, x) in kept.items() if k in before})


def _vector(
    plan: Plan, name: str, old: dict[Plan, Any], fresh: Any, anew: set[Path], count: Any
) -> Any:
    """A number for each leaf, in the new leaves' order."""
    is_steps, known = isinstance(plan.tx, count_per_leaf), {}
    trees = [old[p][k] for p in plan.walk() if p in old for k in _slots(p) if k in old[p]]
    trees += [old[plan]["acc_grads"]] if plan in old and not is_steps else []
    if plan in old and trees:
        layout, values = Layout(trees[0]), np.asarray(old[plan][name])
        if SORTED not in old[plan] and not is_sorted(layout) and len(set(values)) > 1:
            raise plan.ancestors()[0].error(f"the state of {plan.tx.name} {UNKNOWN_ORDER}")
        known = dict(zip((layout.paths[i] for i in layout.order), values, strict=False))
    result = np.array(fresh)
    for n, path in enumerate(plan.layout.paths[i] for i in plan.layout.order):
        if not (is_steps and path in anew):
            result[n] = known.get(path, count if is_steps and plan not in old else result[n])
    return result


def _require_own_counts(plan: Plan, path: Path) -> None:
    if not any(isinstance(outer.tx, count_per_leaf) for outer in plan.ancestors()):
        raise plan.ancestors()[0].error(
            f"{'/'.join(path)!r} starts anew in {plan.tx.name}, so it needs its own step count "
            "for its bias correction. Wrap that optimizer in gradtx.count_per_leaf."
        )
