"""Filling one link's slots from the state that torch keeps for each parameter."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from gradtx.interop.target import Site
from gradtx.interop.torch_values import TorchParam


class Counterpart(NamedTuple):
    """The optimizer in torch that keeps a link's state."""

    name: str
    option: str
    """A key of its parameter groups, by which it is known before it has any state."""
    keys: dict[str, str]
    """torch's name for each slot."""
    reads_step: bool = True


_NOT_RADAM = "amsgrad", "momentum_decay"
_MOMENTS = {"mu": "exp_avg", "nu": "exp_avg_sq"}
COUNTERPARTS = {
    "averaged_sgd_step": Counterpart("ASGD", "lambd", {"ax": "ax", "eta": "eta"}),
    "scale_by_adadelta": Counterpart(
        "Adadelta", "rho", {"e_g": "square_avg", "e_x": "acc_delta"}, False
    ),
    "scale_by_adam": Counterpart("Adam", "betas", _MOMENTS),
    "scale_by_adamax": Counterpart("Adamax", "betas", {"mu": "exp_avg", "nu": "exp_inf"}),
    "scale_by_amsgrad": Counterpart("Adam", "amsgrad", _MOMENTS | {"nu_max": "max_exp_avg_sq"}),
    "scale_by_nadam": Counterpart(
        "NAdam", "momentum_decay", _MOMENTS | {"mu_product": "mu_product"}
    ),
    "scale_by_radam": Counterpart("RAdam", "betas", _MOMENTS),
    "scale_by_rms": Counterpart("RMSprop", "centered", {"nu": "square_avg"}, False),
    "scale_by_rprop": Counterpart(
        "Rprop", "etas", {"step_sizes": "step_size", "prev_updates": "prev"}
    ),
    "scale_by_rss": Counterpart("Adagrad", "lr_decay", {"sum_of_squares": "sum"}, False),
    "scale_by_stddev": Counterpart(
        "RMSprop", "centered", {"mu": "grad_avg", "variance": "square_avg"}, False
    ),
    "trace": Counterpart("SGD or RMSprop", "momentum", {"trace": "momentum_buffer"}, False),
}


def fill_slots(site: Site, paired: dict[int, TorchParam]) -> None:
    """Moves a link's arrays out of `paired`. A parameter that torch has not met yet stays new."""
    link, ctx = site.link, site.ctx
    counterpart = COUNTERPARTS[link.name]
    if problem := _other_meaning(link):
        raise ctx.plan.error(
            f"{problem}, so torch's state does not fit. Use gradtx.dialects.torch."
        )
    slots: dict[str, dict[int, Any]] = {name: {} for name in counterpart.keys}
    for i in sorted(ctx.plan.leaves):
        if i not in paired:
            raise ctx.plan.error(
                f"{link.name} keeps state for {ctx.plan.layout.describe(i)}, but none of torch's "
                "params is paired with it. If torch did not train it, freeze it."
            )
        for name, value in _leaf_slots(site, counterpart, paired[i], i).items():
            slots[name][i] = value
    for name, values in slots.items():
        site.put_leaves(name, values)


def _other_meaning(link: Any) -> str | None:
    if link.name == "scale_by_amsgrad" and not link.max_before_debias:
        return "this amsgrad keeps the largest corrected moment, and torch the largest raw one"
    if link.name == "scale_by_rprop" and link.delayed:
        return "this rprop makes each step one call later than torch's"
    if link.name in ("scale_by_rms", "scale_by_stddev") and link.bias_correction:
        return "torch's RMSprop has no bias correction"
    return None


def _leaf_slots(site: Site, counterpart: Counterpart, param: TorchParam, i: int) -> dict[str, Any]:
    link, ctx = site.link, site.ctx
    if not _is_from(counterpart, param):
        raise ctx.plan.error(
            f"{link.name} continues torch's {counterpart.name}, but another optimizer made this "
            f"state: its group has the options {sorted(param.group.keys() - {'params'})}."
        )
    if (
        link.name == "trace"
        and not param.group["momentum"]
        and "momentum_buffer" not in param.state
    ):
        if np.any(ctx.per_leaf(link.decay, "momentum", ctx.require_params())[i]):
            raise ctx.plan.error(f"tx has momentum, but {param} had none, and so has no buffer.")
        return {}
    if not param.is_started:
        return {}
    if missing := [key for key in counterpart.keys.values() if key not in param.state]:
        raise ctx.plan.error(
            f"{link.name} needs {missing} for {param}, whose state has {sorted(param.state)}. "
            "Another optimizer made it."
        )
    values = {name: param.state.pop(key) for name, key in counterpart.keys.items()}
    if jnp.iscomplexobj(ctx.plan.layout.leaves[i]):
        values = _complex_slots(site, values, i)
    if link.name == "scale_by_stddev":
        values["variance"] = np.maximum(values["variance"] - values["mu"] ** 2, 0)
    elif link.name == "scale_by_rprop":
        values["prev_updates"] = values["step_sizes"] * np.sign(values["prev_updates"])
    elif link.name == "averaged_sgd_step":
        # This weight follows from the step.
        param.state.pop("mu", None)
        values["eta"] = np.broadcast_to(values["eta"], site.slot("eta")[i].shape)
    return values


def _is_from(counterpart: Counterpart, param: TorchParam) -> bool:
    """Adam's state has the keys of RAdam's, and Muon's those of SGD's. Their options differ."""
    options = param.group.keys()
    is_radam = "weight_decay" in options and options.isdisjoint(_NOT_RADAM)
    if counterpart.name in ("Adam", "RAdam") and is_radam != (counterpart.name == "RAdam"):
        return False
    return counterpart.option in options and "ns_steps" not in options


def _complex_slots(site: Site, values: dict[str, Any], i: int) -> dict[str, Any]:
    """torch keeps a moment of each part, as the parts of one complex number."""
    if not jnp.iscomplexobj(site.ctx.require_params()[i]):
        return {
            k: np.stack([x.real, x.imag]) if x.dtype.kind == "c" else x for k, x in values.items()
        }
    if site.link.name not in ("trace", "averaged_sgd_step"):
        raise site.ctx.plan.error(
            f"{site.ctx.plan.layout.describe(i)} is complex, and torch keeps a second moment "
            "for each of its parts. Use gradtx.dialects.torch, or split_real_and_imaginary."
        )
    return values
