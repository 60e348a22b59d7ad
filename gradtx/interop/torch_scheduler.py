"""The count that schedules read, and the progress of `ReduceLROnPlateau`."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gradtx.dialects.lr_scheduler import per_epoch
from gradtx.interop.target import Site
from gradtx.interop.torch_values import TorchParam, as_numpy


def is_plateau(scheduler: Mapping[str, Any] | None) -> bool:
    return isinstance(scheduler, Mapping) and "num_bad_epochs" in scheduler


def find_count(
    root: Site, theirs: list[TorchParam], scheduler: Mapping[str, Any] | None, count: int | None
) -> int:
    """The number of updates made: as given, or else as the scheduler or the optimizer has it."""
    schedules = [schedule for site in root.walk() for schedule in site.schedules]
    is_sgd = any("dampening" in param.group for param in theirs)
    steps = None if is_sgd else max((param.step or 0 for param in theirs), default=0)
    if scheduler is None or is_plateau(scheduler):
        if count is None and steps is None and schedules:
            raise root.ctx.plan.error(
                "tx has a schedule, but torch's SGD does not count its steps. "
                "Pass scheduler=scheduler.state_dict(), or count=."
            )
        return (steps or 0) if count is None else count

    ticks, known = _last_epoch(scheduler), steps if count is None else count
    nodes = jax.tree.leaves(schedules, lambda x: isinstance(x, per_epoch))
    if epochs := [node.steps_per_epoch for node in nodes if isinstance(node, per_epoch)]:
        if known is None:
            raise root.ctx.plan.error(
                "the scheduler counts epochs and torch's SGD counts nothing, so the place in the "
                "epoch is unknown. Pass count=."
            )
        if known // epochs[0] != ticks:
            raise root.ctx.plan.error(
                f"the scheduler is at epoch {ticks}, but {known} updates of {epochs[0]} an epoch "
                f"make {known // epochs[0]}."
            )
        return known
    # A scheduler runs ahead of the optimizer when steps are skipped, as by a `GradScaler`.
    if count not in (None, ticks) or (count is None and ticks < (steps or 0)):
        raise root.ctx.plan.error(
            f"the scheduler has made {ticks} steps, but the optimizer {known}. If it steps once an "
            "epoch, wrap the schedule in per_epoch. Else pass count= in its place."
        )
    return ticks


def _last_epoch(scheduler: Any) -> int:
    if isinstance(scheduler, Mapping) and "last_epoch" in scheduler:
        return int(scheduler["last_epoch"])
    if isinstance(scheduler, Mapping) and scheduler.get("_schedulers"):
        return _last_epoch(scheduler["_schedulers"][0])
    raise ValueError("from_torch: scheduler must be a scheduler's state_dict(), with 'last_epoch'.")


def fill_plateau(
    site: Site, root: Site, paired: dict[int, TorchParam], scheduler: Mapping[str, Any] | None
) -> None:
    """torch cuts each group's rate, where gradtx keeps one factor for the rates of `tx`."""
    ctx = site.ctx
    if scheduler is None or not is_plateau(scheduler):
        raise ctx.plan.error("reduce_on_plateau needs scheduler=, the state of ReduceLROnPlateau.")
    if scheduler["mode"] != "min":
        raise ctx.plan.error("reduce_on_plateau takes a loss, but the scheduler's mode is 'max'.")
    scales = []
    for other in root.walk():
        if other.link.name == "scale_by_learning_rate":
            leaves = other.ctx.require_params()
            rates = other.ctx.per_leaf(other.link.learning_rate, "learning_rate", leaves)
            known = [i for i in rates if i in paired and np.all(rates[i])]
            scales += [np.mean(as_numpy(paired[i].group["lr"]) / rates[i]) for i in known]
    if not scales or not np.allclose(scales, scales[0], rtol=1e-5, atol=0):
        raise ctx.plan.error(
            "the groups' rates must be one multiple of the learning rates of tx, but the factors "
            f"are {sorted(set(map(float, scales)))}. Give tx the rates that the run began with."
        )
    site.put("scale", scales[0])
    site.put("best_value", as_numpy(scheduler["best"]))
    site.put("plateau_count", scheduler["num_bad_epochs"])
    site.put("cooldown_count", scheduler["cooldown_counter"])
