"""Records what other people's optimizers and schedules do: `python -m tests.authors.record`.

tests/reference/README.md lists the packages to install.
"""

import importlib.metadata
import importlib.util
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from adabelief_pytorch import AdaBelief
from dadaptation import DAdaptAdam
from dog import DoG, LDoG
from lion_pytorch import Lion
from madgrad import MADGRAD
from mechanic_pytorch import mechanize
from momo import Momo, MomoAdam
from parameterfree import COCOB
from prodigyopt import Prodigy
from pytorch_optimizer import AdEMAMix, Lookahead
from schedulefree import AdamWScheduleFree, ScheduleFreeWrapper, SGDScheduleFree
from torch import optim
from torch.optim import lr_scheduler

from tests.authors import problem
from tests.authors.problem import EARLY_WARM_UP, LOSSES, START, STEPS, WARM_UP

PATH = Path(__file__).parent.parent / "reference" / "authors.json"
PACKAGES = (
    *("torch", "timm", "pytorch-optimizer", "adabelief-pytorch", "dadaptation", "dog-optimizer"),
    *("lion-pytorch", "madgrad", "mechanic-pytorch", "prodigyopt", "schedulefree"),
    *("momo-opt", "parameterfree"),
)
KEPT = 2, 7, STEPS
RAMP = np.minimum(np.arange(STEPS) / 5, 1)

# These packages' __init__ files import torchvision, which the optimizers themselves do without.
for package in ("timm", "timm.optim"):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def timm(name):
    module, kind = name.split(".")
    return getattr(importlib.import_module(f"timm.optim.{module}"), kind)


def as_vector(leaves):
    return torch.cat([leaf.reshape(-1) for leaf in leaves])


def moves(build, factors=None, *, shape=problem.MATRIX, before=None, evaluate=False, loss=None):
    """How far the params are from the start after the `KEPT` steps.

    `factors` multiply the rate, and `before(params, optimizer, t)` runs ahead of each step.
    """
    params = [torch.tensor(x, requires_grad=True) for x in problem.as_tree(START, shape).values()]
    optimizer, result = build(params), {}
    peak = optimizer.param_groups[0].get("lr")

    def closure(t):
        optimizer.zero_grad()
        batch = torch.tensor(problem.CURVATURES[t]), torch.tensor(problem.TARGETS[t])
        value = loss(as_vector(params)) if loss else problem.loss(as_vector(params), *batch)
        value.backward()
        return value

    for t in range(STEPS):
        if factors is not None:
            for group in optimizer.param_groups:
                group["lr"] = peak * float(factors[t])
        if hasattr(optimizer, "train"):
            optimizer.train()
        closure(t)
        if before:
            before(params, optimizer, t)
        optimizer.step(partial(closure, t)) if loss else optimizer.step()
        if evaluate:
            optimizer.eval()
        if t + 1 in KEPT:
            result[t + 1] = rounded(as_vector(params).detach().numpy() - START)
    return result


def rounded(values):
    return [float(f"{x:.9g}") for x in values]


def run(kind, lr, factors=WARM_UP, *, evaluate=False, shape=problem.MATRIX, **options):
    return moves(lambda p: kind(p, lr=lr, **options), factors, shape=shape, evaluate=evaluate)


def momo(kind, **options):
    """MoMo's `step` wants a closure, so this hands it the loss of the step."""

    def build(params):
        optimizer = kind(params, **options)
        optimizer.step = lambda step=optimizer.step: step(loss=optimizer.loss)
        return optimizer

    def tell(params, optimizer, t):
        batch = torch.tensor(problem.CURVATURES[t]), torch.tensor(problem.TARGETS[t])
        optimizer.loss = problem.loss(as_vector(params).detach(), *batch)

    return moves(build, EARLY_WARM_UP, before=tell)


def clipped(clip):
    return moves(partial(optim.SGD, lr=0.1), before=lambda params, *_: clip(params))


def on_plateau(losses, window=1, **options):
    def build(params):
        optimizer = optim.SGD(params, lr=0.1)
        optimizer.scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, **options)
        return optimizer

    def judge(params, optimizer, t):
        if (t + 1) % window == 0:
            optimizer.scheduler.step(losses[t + 1 - window : t + 1].mean())

    return moves(build, before=judge)


def lbfgs(params):
    never = {"tolerance_grad": 0, "tolerance_change": 0}
    return optim.LBFGS(params, lr=0.3, max_iter=1, history_size=STEPS, **never)


def optimizers():
    betas, decay = {"betas": (0.8, 0.9)}, {"weight_decay": 0.1}
    adam = betas | {"eps": 1e-3}
    # This makes Dozat's momentum schedule constant.
    nadam = adam | {"momentum_decay": 1e6}
    belief = {"rectify": False, "print_change_log": False}
    estimated = {"decouple": True, "use_bias_correction": True}
    tuned = estimated | adam | decay | {"d0": 1e-2}
    adan = {"betas": (0.8, 0.7, 0.9), "eps": 1e-3, "no_prox": True}
    lars = {"momentum": 0.9, "trust_coeff": 0.1, "eps": 0, "always_adapt": True}
    lamb = {"max_grad_norm": None, "always_adapt": True}
    tf = {"alpha": 0.8, "eps": 1e-3, "momentum": 0.5}
    return {
        "SGD": run(optim.SGD, 0.1),
        "SGD momentum": run(optim.SGD, 0.1, momentum=0.8),
        "SGD nesterov": run(optim.SGD, 0.1, momentum=0.8, nesterov=True, **decay),
        "SGD dampening": run(optim.SGD, 0.1, momentum=0.8, dampening=0.3),
        "Adagrad": run(optim.Adagrad, 0.5, initial_accumulator_value=0.1 + 1e-3, eps=0),
        "Adadelta": run(optim.Adadelta, 1.0, rho=0.8, eps=1e-3, **decay),
        "RMSprop": run(optim.RMSprop, 0.1, alpha=0.8, eps=1e-3),
        "RMSprop centered": run(optim.RMSprop, 0.1, alpha=0.8, eps=1e-3, centered=True),
        "RMSpropTF": run(timm("rmsprop_tf.RMSpropTF"), 0.1, **tf),
        "RMSpropTF centered": run(timm("rmsprop_tf.RMSpropTF"), 0.1, centered=True, **tf),
        "Adam": run(optim.Adam, 0.1),
        "Adam b1=0": run(optim.Adam, 0.1, betas=(0.0, 0.9), eps=1e-3),
        "Adam amsgrad": run(optim.Adam, 0.1, amsgrad=True, **adam),
        "AdamW": run(optim.AdamW, 0.1, **adam, **decay),
        "AdamW on w": moves(adamw_on_w, WARM_UP),
        "AdamW cautious": run(timm("adamw.AdamWLegacy"), 0.1, caution=True, **adam, **decay),
        "NAdam": run(optim.NAdam, 0.1, **nadam),
        "NAdam decoupled": run(optim.NAdam, 0.1, decoupled_weight_decay=True, **nadam, **decay),
        "RAdam": run(optim.RAdam, 0.1),
        "RAdam short": run(optim.RAdam, 0.1, **adam),
        "Adamax": run(optim.Adamax, 0.1, **adam),
        "Adamax decoupled": moves(partial(optim.Adamax, lr=0.1, **adam), WARM_UP, before=shrink),
        "AdaBelief": run(AdaBelief, 0.1, **belief),
        "AdaBelief decay": run(AdaBelief, 0.1, **belief, **adam, **decay),
        "Adan": run(timm("adan.Adan"), 0.1),
        "Adan decay": run(timm("adan.Adan"), 0.1, **adan, **decay),
        "AdEMAMix": run(AdEMAMix, 0.1, betas=(0.8, 0.9, 0.97), weight_decouple=True, **decay),
        "Adopt": run(timm("adopt.Adopt"), 0.1, clip_exp=0.25),
        "Adopt unclipped": run(timm("adopt.Adopt"), 0.1, clip_exp=None, eps=0.5, **betas),
        "Lion": run(Lion, 0.1, betas=(0.7, 0.9), **decay),
        "Rprop": run(optim.Rprop, 0.1, None),
        "Rprop bounded": run(optim.Rprop, 0.1, None, etas=(0.3, 1.5), step_sizes=(0.02, 0.2)),
        "Lars": run(timm("lars.Lars"), 0.5, None, **lars),
        "Lars nesterov": run(timm("lars.Lars"), 0.5, None, nesterov=True, **lars),
        "Lamb": run(timm("lamb.Lamb"), 0.1, **lamb, **adam, **decay),
        "NvNovoGrad": run(timm("nvnovograd.NvNovoGrad"), 0.1, **adam, **decay),
        "Adafactor": run(optim.Adafactor, 0.1, None, eps=(1e-30, 1e-3), shape=(2, 3, 4), **decay),
        "Adafactor relative": run(
            timm("adafactor.Adafactor"), None, None, min_dim_size_to_factor=1
        ),
        "Adafactor whole": run(
            timm("adafactor.Adafactor"), 0.1, eps=1e-3, clip_threshold=0.7, **betas
        ),
        "Prodigy": run(Prodigy, 1.0, None, **estimated),
        "Prodigy tuned": run(Prodigy, 1.0, EARLY_WARM_UP, beta3=0.8, d_coef=2.0, **tuned),
        "Prodigy safeguard": run(Prodigy, 2.0, EARLY_WARM_UP, safeguard_warmup=True, **tuned),
        "DAdaptAdam": run(DAdaptAdam, 1.0, None, **estimated),
        "DAdaptAdam tuned": run(DAdaptAdam, 1.0, EARLY_WARM_UP, **tuned),
        "MADGRAD": run(MADGRAD, 0.1, None),
        "MADGRAD warm-up": run(MADGRAD, 0.1, momentum=0.5, eps=1e-3, **decay),
        "LDoG": run(LDoG, 1.0, None, reps_rel=0.05, eps=1e-3),
        "Mechanic": run(mechanize(optim.SGD, 0.0, s_init=0.01), 0.5, None),
        "SGDScheduleFree": run(SGDScheduleFree, 0.2, None, evaluate=True, momentum=0.8, **decay),
        "SGDScheduleFree warm-up": run(SGDScheduleFree, 0.2, RAMP, evaluate=True),
        "AdamWScheduleFree": run(AdamWScheduleFree, 0.1, RAMP, evaluate=True, **adam, **decay),
        "ScheduleFreeWrapper": run(schedule_free_rmsprop, 0.1, EARLY_WARM_UP),
        "Lookahead": run(lookahead_adam, 0.1),
        "Lookahead reset": run(lookahead_momentum, 0.1, None),
        "LBFGS": moves(lbfgs, loss=problem.wells),
        "clip_grad_value_": clipped(partial(torch.nn.utils.clip_grad_value_, clip_value=0.7)),
        "ReduceLROnPlateau": on_plateau(LOSSES, patience=1, threshold=0.01),
        "ReduceLROnPlateau cooldown": on_plateau(LOSSES, patience=0, cooldown=2, min_lr=0.01),
        "DoG": run(DoG, 1.0, None, reps_rel=0.02, weight_decay=0.1),
        "COCOB": moves(partial(COCOB, alpha=2.5, weight_decay=0.1)),
        "MoMo": momo(Momo, lr=3.0, beta=0.8, lb=1.0, weight_decay=0.1),
        "MoMo adaptive": momo(Momo, lr=3.0, lb=-5.0, weight_decay=0.1, use_fstar=True),
        "MoMo-Adam": momo(MomoAdam, lr=3.0, lb=1.0, **adam, **decay),
        "MoMo-Adam adaptive": momo(MomoAdam, lr=3.0, lb=-5.0, use_fstar=True, **adam, **decay),
        "ReduceLROnPlateau means": on_plateau(LOSSES, 3, patience=0),
        "ReduceLROnPlateau negative": on_plateau(
            LOSSES - 10, patience=2, threshold=0.1, threshold_mode="abs"
        ),
    }


def shrink(params, optimizer, t):
    for param in params:
        param.data *= 1 - 0.1 * optimizer.param_groups[0]["lr"]


def adamw_on_w(params):
    groups = [{"params": params[:1], "weight_decay": 0}, {"params": params[1:]}]
    return optim.AdamW(groups, 0.1, weight_decay=0.1)


def schedule_free_rmsprop(params, lr):
    base = optim.RMSprop(params, lr, alpha=0.8, eps=1e-3)
    # The wrapper writes to the state first, which RMSprop would take for its own.
    for param in params:
        base.state[param].update(step=torch.tensor(0.0), square_avg=torch.zeros_like(param))
    return ScheduleFreeWrapper(base, momentum=0.8, weight_lr_power=1)


def lookahead_adam(params, lr):
    return Lookahead(optim.Adam(params, lr), k=3, alpha=0.4)


def lookahead_momentum(params, lr):
    return Lookahead(optim.SGD(params, lr, 0.8), k=3, alpha=0.4, pullback_momentum="reset")


def rates(kind, *arguments, **options):
    optimizer, result = optim.SGD([torch.zeros(1)], lr=0.1), []
    scheduler = kind(optimizer, *arguments, **options)
    for _ in range(STEPS):
        result.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return rounded(result)


def after_warm_up(optimizer, kind, *arguments, **options):
    pieces = [lr_scheduler.LinearLR(optimizer, 0.1, 1, 5), kind(optimizer, *arguments, **options)]
    return lr_scheduler.SequentialLR(optimizer, pieces, [5])


def schedules():
    cosine, one_cycle = lr_scheduler.CosineAnnealingLR, lr_scheduler.OneCycleLR
    cycle = {"pct_start": 0.25, "final_div_factor": 100, "cycle_momentum": False}
    return {
        "LinearLR": rates(lr_scheduler.LinearLR, 0.1, 1, 5),
        "PolynomialLR": rates(lr_scheduler.PolynomialLR, 17, 2.5),
        "ExponentialLR": rates(lr_scheduler.ExponentialLR, 0.9),
        "StepLR": rates(lr_scheduler.StepLR, 7, 0.5),
        "MultiStepLR": rates(lr_scheduler.MultiStepLR, [3, 11], 0.3),
        "CosineAnnealingLR": rates(cosine, 23, 0.01),
        "CosineAnnealingWarmRestarts": rates(lr_scheduler.CosineAnnealingWarmRestarts, 4, 2, 0.01),
        "LinearLR, CosineAnnealingLR": rates(after_warm_up, cosine, 18, 0.02),
        "LinearLR, ExponentialLR": rates(after_warm_up, lr_scheduler.ExponentialLR, 0.9),
        "OneCycleLR": rates(one_cycle, 0.1, STEPS, **cycle),
        "OneCycleLR linear": rates(
            one_cycle, 0.1, STEPS, anneal_strategy="linear", three_phase=True, **cycle
        ),
    }


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    versions = {name: importlib.metadata.version(name) for name in PACKAGES}
    cases = optimizers() | schedules()
    lines = ",\n".join(f'"{k}":{json.dumps(v, separators=(",", ":"))}' for k, v in cases.items())
    head = f'"system":"PyPI packages",\n"version":{json.dumps(versions)}'
    PATH.write_text(f'{{{head},\n"cases":{{\n{lines}\n}}}}\n')
