"""Which of torch's numbered params is which leaf, and how their axes correspond."""

import collections
from typing import Any

import jax
import numpy as np

from gradtx.core.context import Context
from gradtx.core.trees.labels import as_mask
from gradtx.interop.torch_values import TorchParam

_FLAX_WEIGHTS = "kernel", "scale", "embedding"
_ADVICE = (
    "Pass order=, with the leaves' paths in the order of the optimizer's params, or with a tree "
    "like the params that holds torch's indices or names."
)


def pair_up(theirs: list[TorchParam], order: Any, ctx: Context) -> dict[int, TorchParam]:
    """torch's parameter for each leaf that has one."""
    paths = _dotted_paths(ctx)
    if order is not None:
        pairs = _by_order(theirs, order, ctx)
    elif any(p.name and _leaf_named(p.name, paths) is not None for p in theirs):
        pairs = _by_names(theirs, [p.name or "" for p in theirs], ctx)
    elif _is_ordered(theirs, ctx):
        pairs = list(zip(sorted(ctx.plan.layout.floats), theirs, strict=True))
    else:
        pairs = _by_shape(theirs, ctx)
    paired: dict[int, TorchParam] = {}
    for i, param in pairs:
        if i in paired or param in paired.values():
            twice = ctx.plan.layout.describe(i) if i in paired else param
            raise ctx.plan.error(f"{twice} is paired twice.")
        paired[i] = param
    for param in theirs:
        if param.state and param not in paired.values():
            raise ctx.plan.error(f"{param} has state, but no leaf of the params is paired with it.")
    return paired


def _by_order(theirs: list[TorchParam], order: Any, ctx: Context) -> list[tuple[int, TorchParam]]:
    known: dict[Any, TorchParam] = {p.index: p for p in theirs}
    known |= {p.name: p for p in theirs if p.name}
    is_names = isinstance(order, list | tuple) and all(isinstance(x, str) for x in order)
    # Where the params are a list too, a list of names is a tree like them.
    is_flat = all(len(path) == 1 and path[0].isdigit() for path in ctx.plan.layout.paths)
    if is_names and not (is_flat and known.keys() >= set(order)):
        if len(order) != len(theirs):
            raise ctx.plan.error(
                f"order has {len(order)} names, but torch has {len(theirs)} params."
            )
        return _by_names(theirs, list(order), ctx)
    view, pairs = ctx.plan.layout.view(order, f"{ctx.plan.name}: order"), []
    for i in sorted(ctx.plan.layout.floats):
        if (key := view[i]) is None:
            continue
        if (key := key if isinstance(key, str) else int(key)) not in known:
            raise ctx.plan.error(
                f"order has {key!r} for {ctx.plan.layout.describe(i)}, but the state_dict has no "
                f"such parameter. It has {[p.name or p.index for p in theirs]}."
            )
        pairs.append((i, known[key]))
    return pairs


def _by_names(
    theirs: list[TorchParam], names: list[str], ctx: Context
) -> list[tuple[int, TorchParam]]:
    pairs, paths = [], _dotted_paths(ctx)
    for param, name in zip(theirs, names, strict=True):
        if (i := _leaf_named(name, paths)) is not None:
            pairs.append((i, param))
        elif param.state:
            examples = [".".join(path) for path in ctx.plan.layout.paths[:3]]
            raise ctx.plan.error(
                f"no leaf is named {name!r}. Paths look like {examples}. {_ADVICE}"
            )
    return pairs


def _dotted_paths(ctx: Context) -> dict[str, int]:
    return {".".join(ctx.plan.layout.paths[i]).replace("/", "."): i for i in ctx.plan.layout.floats}


def _leaf_named(name: str, paths: dict[str, int]) -> int | None:
    """The leaf at a dotted path. What torch calls a weight, Flax has three names for."""
    *module, last = name.replace("/", ".").split(".")
    for endings in ((last,), _FLAX_WEIGHTS if last == "weight" else ()):
        for outer in ((), ("params",)):
            spellings = [".".join((*outer, *module, ending)) for ending in endings]
            if len(found := [x for x in spellings if x in paths]) == 1:
                return paths[found[0]]
    return None


def _is_ordered(theirs: list[TorchParam], ctx: Context) -> bool:
    """Whether the params are sequences. torch numbers group by group, so they must show groups."""
    keys = [key for key, _ in jax.tree.leaves_with_path(ctx.plan.layout.tree)]
    if not all(isinstance(k, jax.tree_util.SequenceKey) for key in keys for k in key):
        return False
    sizes = list(collections.Counter(id(p.group) for p in theirs).values())
    outer = collections.Counter(
        ctx.plan.layout.paths[i][:1] for i in sorted(ctx.plan.layout.floats)
    )
    is_one_group = len(sizes) == 1 and len(theirs) == len(ctx.plan.layout.floats)
    return is_one_group or sizes == list(outer.values())


def _by_shape(theirs: list[TorchParam], ctx: Context) -> list[tuple[int, TorchParam]]:
    pairs, shapes = [], {i: ctx.plan.layout.leaves[i].shape for i in sorted(ctx.plan.layout.floats)}
    for param in theirs:
        if param.shape is None:
            continue
        # A leaf may be stored transposed, so the order of its axes proves nothing.
        alike = [i for i, shape in shapes.items() if sorted(shape) == sorted(param.shape)]
        if len(alike) != 1:
            leaves = " or ".join(map(ctx.plan.layout.describe, alike[:3])) or "no leaf"
            raise ctx.plan.error(f"{param} has shape {param.shape}, which fits {leaves}. {_ADVICE}")
        pairs.append((alike[0], param))
    # Where there is no state, there is none to mix up.
    left = sorted(shapes.keys() - dict(pairs).keys())
    blank = [param for param in theirs if param.shape is None]
    return pairs + list(zip(left, blank, strict=False))


def arrange(paired: dict[int, TorchParam], transpose: Any, ctx: Context) -> None:
    """Gives each array of the state the axes of its leaf."""
    changes = (
        {}
        if transpose is None
        else as_mask(transpose).resolve(ctx.plan.layout, paired, "from_torch: transpose")
    )
    for i, param in paired.items():
        shape, where = param.shape, ctx.plan.layout.describe(i)
        if shape is None:
            continue
        # Where a kernel is square, nothing else would show the mistake.
        if transpose is None and len(shape) > 1 and ctx.plan.layout.paths[i][-1:] == ("kernel",):
            raise ctx.plan.error(
                f"{where} looks like a Flax kernel, whose axes are not in torch's order. Pass "
                "transpose='kernel', or transpose=False if they are."
            )
        for key, x in param.state.items():
            if x.shape != shape:
                continue
            try:
                param.state[key] = x = _rearranged(x, changes.get(i, False))
            except ValueError as error:
                raise ctx.plan.error(
                    f"transpose fails on {where}, shape {shape}: {error}"
                ) from None
            if x.shape != ctx.plan.layout.leaves[i].shape:
                raise ctx.plan.error(
                    f"{where} has shape {ctx.plan.layout.leaves[i].shape}, but the state of "
                    f"{param} has shape {x.shape}. Check order=, transpose= and the optimizer."
                )


def _rearranged(x: np.ndarray, change: Any) -> np.ndarray:
    if callable(change):
        return np.asarray(change(x))
    if isinstance(change, tuple):
        return x.transpose(change)
    if change not in (True, False):
        raise ValueError(f"{change!r} is not a bool, a tuple of axes or a function.")
    return np.moveaxis(x, (0, 1), (-1, -2)) if change and x.ndim > 1 else x
