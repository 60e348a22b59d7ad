"""Records authors.json: what the authors' own code makes of a few gradients, in float64.

It needs Python 3.12 and none of gradtx:

    pip install torch==2.13.0 numpy absl-py
    pip install --no-deps muon-optimizer==0.1.0 galore-torch==1.0 emerging-optimizers==0.3.0
    python tests/matrices/record_authors.py

The packages cast to bfloat16 or float32 for speed. Those casts are turned off here.
"""

import importlib.util
import json
import sys
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch

SHAPES = {"tall": (5, 3), "wide": (2, 5), "square": (3, 3)}
STEPS = 8


def inputs():
    """The first params and the gradients. The wide leaf is idle at step 2, and rows swap ranks."""
    rng = np.random.default_rng(0)
    start = {name: rng.normal(size=shape).round(1) for name, shape in SHAPES.items()}
    grads = {name: rng.normal(size=(STEPS, *shape)).round(2) for name, shape in SHAPES.items()}
    grads["wide"][1] = 0
    grads["square"][4:, 2] *= 8
    return start, grads


def stepped(make):
    """A run of a torch optimizer on one matrix."""

    def run(start, grads, **options):
        param = torch.nn.Parameter(start)
        optimizer = make(param, **options)
        for g in grads:
            param.grad = g.clone()
            optimizer.step()
        return param

    return run


def jordan(param, **options):
    from muon import SingleDeviceMuon

    return SingleDeviceMuon([param], **options)


def torch_muon(param, **options):
    return torch.optim.Muon([param], **options)


def galore(param, lr, betas, eps, **projection):
    # The package's __init__ imports bitsandbytes, and its AdamW a version check, for other uses.
    package = types.ModuleType("galore_torch")
    package.__path__ = importlib.util.find_spec("galore_torch").submodule_search_locations
    stubs = {"galore_torch": package, "transformers.utils.versions": mock.Mock()}
    with mock.patch.dict(sys.modules, stubs):
        from galore_torch.adamw import AdamW
    # As in optax, the longer side is projected. The package's default is the shorter one.
    side = "left" if param.shape[0] >= param.shape[1] else "right"
    group = {"params": [param], "proj_type": side, **projection}
    return AdamW([group], lr, betas, eps, no_deprecation_warning=True)


def soap(param, grads, lr, betas, eps, weight_decay, every):
    """NVIDIA's functions in the order of the paper's algorithm 3: the bases change after a step."""
    from emerging_optimizers.scalar_optimizers.update_functions import calculate_adam_update
    from emerging_optimizers.soap import soap

    factors, bases = (
        [make(n) for n in param.shape] for make in (lambda n: torch.zeros(n, n), torch.eye)
    )
    mean, squares = torch.zeros_like(param), torch.zeros_like(param)
    for t, g in enumerate(grads, 1):
        settings = {"betas": betas, "eps": eps, "correct_bias": True, "nesterov": False, "step": t}
        step = calculate_adam_update(soap.precondition(g, bases), mean, squares, **settings)
        param = param - lr * (soap.precondition(step, bases, [[0], [1]]) + weight_decay * param)
        soap.update_kronecker_factors(factors, g, betas[1])
        if t % every == 0:
            bases, mean, squares = soap.update_eigenbasis_and_exp_avgs(
                factors, bases, squares, mean
            )
    return param


RUNS = {"muon-optimizer": stepped(jordan), "torch.optim.Muon": stepped(torch_muon)}
RUNS |= {"galore-torch": stepped(galore), "emerging-optimizers": soap}

TORCH = {"lr": 0.1, "eps": 1e-12, "weight_decay": 0.2, "momentum": 0.7}
QUINTIC = {"ns_coefficients": (1.875, -1.25, 0.375), "ns_steps": 7}
GALORE = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-12}
# An earlier refresh of SOAP would leave the basis of a null space to rounding errors.
CASES = [
    ("muon-optimizer", {"lr": 0.02, "momentum": 0.95, "weight_decay": 0.1}),
    ("torch.optim.Muon", TORCH | {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}),
    ("torch.optim.Muon", TORCH | {"nesterov": True} | QUINTIC),
    ("galore-torch", GALORE | {"rank": 2, "update_proj_gap": 3, "scale": 0.25}),
    ("galore-torch", GALORE | {"rank": 1, "update_proj_gap": 200, "scale": 1.0}),
    (
        "emerging-optimizers",
        {"lr": 0.1, "betas": (0.95, 0.95), "eps": 1e-8, "weight_decay": 0, "every": 3},
    ),
    (
        "emerging-optimizers",
        {"lr": 0.1, "betas": (0.5, 0.8), "eps": 0.01, "weight_decay": 0.2, "every": 4},
    ),
]


def main():
    torch.set_default_dtype(torch.float64)
    torch.Tensor.bfloat16 = torch.Tensor.float = torch.Tensor.clone
    start, grads = inputs()

    def ends(system, options):
        pairs = {name: map(torch.tensor, (start[name], grads[name])) for name in SHAPES}
        found = {name: RUNS[system](*pair, **options) for name, pair in pairs.items()}
        return {name: x.detach().numpy().round(11) for name, x in found.items()}

    cases = [{"system": s, "options": options, "end": ends(s, options)} for s, options in CASES]
    record = {"start": start, "grads": grads, "cases": cases}
    text = json.dumps(record, default=np.ndarray.tolist, separators=(",", ":"))
    Path(__file__).with_name("authors.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
