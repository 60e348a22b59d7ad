"""Taking over a run from torch."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtx.core.state import State
from gradtx.core.transformation import GradientTransformation
from gradtx.interop.clock import checked_count
from gradtx.interop.target import Site, Target
from gradtx.interop.torch_order import arrange, pair_up
from gradtx.interop.torch_scheduler import fill_plateau, find_count, is_plateau
from gradtx.interop.torch_slots import COUNTERPARTS, fill_slots
from gradtx.interop.torch_values import TorchParam, read_params
from gradtx.pytrees import PyTree

_UPDATE_COUNTS = {"MultiSteps": "gradient_step", "apply_if_finite": "applied"}
"""Wrappers for what a training loop does in torch. They start between two updates."""


def from_torch(
    tx: GradientTransformation,
    state_dict: Mapping[str, Any],
    params: PyTree,
    *,
    order: Any = None,
    transpose: Any = None,
    scheduler: Mapping[str, Any] | None = None,
    count: int | None = None,
) -> State:
    """Converts the state of an optimizer in torch, so that `tx` continues that run.

    The hyperparameters come from `tx`, and not from the parameter groups. Call this outside `jit`.

    Args:
        tx: The optimizer from `dialects.torch`, or another whose state means the same.
        state_dict: `optimizer.state_dict()`, with tensors or NumPy arrays.
        params: The params as they are now.
        order: Which leaf is which of torch's params: a list of the leaves' paths, such as
            `"layer.weight"`, in torch's order; or a tree like the params that holds torch's indices
            or names. It is not needed if the `state_dict` has `param_names` that are such paths,
            if the params are lists or tuples in torch's order, or if all their shapes differ.
        transpose: A mask, such as `"kernel"`, of the leaves that are `(..., in, out)` where torch
            has `(out, in, ...)`. A label of `by_path` may also be a tuple of torch's axes in the
            leaf's order, or a function from torch's array to the leaf's.
        scheduler: `scheduler.state_dict()`, for the count that schedules read.
        count: That count itself. The default is the largest `step` in the state.

    Returns:
        The state for `tx`.

    Raises:
        ValueError: If something is missing from `state_dict`, or would be left over.
    """
    target = Target(tx, params, "from_torch")
    root, ctx = target.root, target.ctx
    _check_links(root)
    count, theirs = checked_count(count, "from_torch"), read_params(state_dict)
    paired = pair_up(theirs, order, ctx)
    arrange(paired, transpose, ctx)
    count = find_count(root, theirs, scheduler, count)
    if is_plateau(scheduler) and all(link.name != "reduce_on_plateau" for link in tx.walk()):
        raise ctx.plan.error("the scheduler is ReduceLROnPlateau, but tx has no reduce_on_plateau.")

    for site in root.walk():
        name = site.link.name
        if name in COUNTERPARTS:
            fill_slots(site, paired)
        elif name == "count_per_leaf":
            steps = np.zeros(site.state["steps"].shape, int)
            for i in site.ctx.plan.leaves & paired.keys():
                steps[i] = _steps(paired[i], count)
            site.put("steps", steps)
        elif name in _UPDATE_COUNTS:
            site.put(_UPDATE_COUNTS[name], count)
        elif name == "reduce_on_plateau":
            fill_plateau(site, root, paired, scheduler)

    for param in theirs:
        if param.state:
            raise ctx.plan.error(
                f"{tx.name} has no place for {sorted(param.state)} of {param}. Another optimizer "
                "made this state, or tx does not train that leaf."
            )
    _check_shared_count(root, paired, count)
    return target.state(count)


def _check_links(root: Site) -> None:
    """Refuses a link whose state torch cannot supply."""
    known = {*COUNTERPARTS, *_UPDATE_COUNTS, "count_per_leaf", "reduce_on_plateau"}
    stepped: frozenset[int] = frozenset()
    for site in root.walk():
        name, ctx = site.link.name, site.ctx
        if name == "flatten" or (site.state is not None and name not in known):
            raise ctx.plan.error(
                f"torch's optimizers keep nothing that {name} could continue from."
            )
        if name in COUNTERPARTS and stepped & ctx.plan.leaves:
            raise ctx.plan.error(
                f"tx has {name} after the learning rate, but torch's state is from before it. "
                "Use gradtx.dialects.torch."
            )
        if site.link.returns == "step":
            stepped |= ctx.plan.leaves


def _steps(param: TorchParam, count: int) -> int:
    if param.step is not None:
        return param.step
    # SGD has no step, and only needs to know whether the first is over.
    return max(count, 1) if param.is_started else 0


def _check_shared_count(site: Site, paired: dict[int, TorchParam], count: int) -> None:
    """Refuses leaves at steps of their own, where one count serves the whole tree."""
    link = site.link
    if link.name == "count_per_leaf":
        return
    is_dampened = link.name == "trace" and link.dampening is not None
    if is_dampened or (link.name in COUNTERPARTS and COUNTERPARTS[link.name].reads_step):
        for i in sorted(site.ctx.plan.leaves):
            if (steps := _steps(paired[i], count)) != count:
                raise site.ctx.plan.error(
                    f"{site.ctx.plan.layout.describe(i)} has made {steps} steps, but {link.name} "
                    f"would read the run's count, {count}. Use gradtx.dialects.torch, or wrap tx "
                    "in count_per_leaf."
                )
    for part in site.children:
        _check_shared_count(part, paired, count)
