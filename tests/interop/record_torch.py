"""Records runs of real torch for `test_from_torch.py`: `python -m tests.interop.record_torch`.

Each run has the optimizer's state after `BEFORE` steps, and the params then and after all `STEPS`.
"""

import json
from pathlib import Path

import numpy as np

RECORDING = Path(__file__).with_name("torch_runs.json")
BEFORE, STEPS = 4, 7
# torch numbers these in this order, which is not the sorted one, and two have the same shape.
SHAPES = {"out": (2,), "mid": (2, 3), "in": (2,)}
LOSSES = 3.0, 4.0, 4.0, 4.0, 4.0, 4.0, 2.0
BETAS = {"lr": 0.1, "betas": (0.7, 0.8)}

OPTIMIZERS = {
    "adadelta": ("Adadelta", {"rho": 0.7, "eps": 0.01}),
    "adagrad": ("Adagrad", {"lr": 0.1, "lr_decay": 0.2, "initial_accumulator_value": 0.3}),
    "adam": ("Adam", BETAS),
    "adamax": ("Adamax", BETAS),
    "adamw": ("AdamW", BETAS | {"weight_decay": 0.1}),
    "amsgrad": ("Adam", BETAS | {"amsgrad": True, "maximize": True}),
    "asgd": ("ASGD", {"lr": 0.1, "lambd": 0.3, "t0": 1}),
    "centered": ("RMSprop", {"alpha": 0.7, "centered": True, "momentum": 0.5}),
    "dampened": ("SGD", {"lr": 0.1, "momentum": 0.8, "dampening": 0.4}),
    "momentum": ("SGD", {"lr": 0.1, "momentum": 0.8}),
    "nadam": ("NAdam", BETAS),
    "radam": ("RAdam", BETAS),
    "rmsprop": ("RMSprop", {"alpha": 0.7}),
    "rprop": ("Rprop", {"lr": 0.1}),
    "sgd": ("SGD", {"lr": 0.1}),
}
SCHEDULERS = {
    "decaying": ("ExponentialLR", {"gamma": 0.7}),
    "epochs": ("ExponentialLR", {"gamma": 0.7}),
    "plateau": ("ReduceLROnPlateau", {"factor": 0.5, "patience": 1}),
}
EPOCH = 3
RUNS = [
    *(f"{name} uneven" for name in OPTIMIZERS),
    *("adadelta", "adamax", "adamw", "centered", "momentum", "radam", "rmsprop"),
    *("sgd decaying", "adam decaying", "adam epochs", "adam plateau", "adam groups"),
]


def values(run, seed):
    """The first params for the seed 0, and else a step's gradients.

    In an uneven run one leaf is complex, one skips a step, and one starts after the import.
    """
    rng, uneven = np.random.default_rng(seed), "uneven" in run
    tree = {name: rng.standard_normal(shape) for name, shape in SHAPES.items()}
    if uneven:
        tree["mid"] = tree["mid"] + 1j * rng.standard_normal(SHAPES["mid"])
        tree["out"] = None if seed == 2 else tree["out"]
        tree["in"] = None if 1 <= seed <= BEFORE else tree["in"]
    return tree


def record(run):
    import torch

    name, _, variant = run.partition(" ")
    params = {key: torch.tensor(x, requires_grad=True) for key, x in values(run, 0).items()}
    groups = [{"params": list(params.values())}]
    if variant == "groups":
        named = list(params.items())
        groups = [{"params": named[2:], "lr": 0.3}, {"params": named[:2]}]
    optimizer = getattr(torch.optim, OPTIMIZERS[name][0])(groups, **OPTIMIZERS[name][1])
    scheduler = None
    if variant in SCHEDULERS:
        kind, options = SCHEDULERS[variant]
        scheduler = getattr(torch.optim.lr_scheduler, kind)(optimizer, **options)
    for step in range(1, STEPS + 1):
        for key, grad in values(run, step).items():
            params[key].grad = None if grad is None else torch.tensor(grad)
        # gradtx's link sees a loss before the step that it scales.
        if variant == "plateau":
            scheduler.step(LOSSES[step - 1])
        optimizer.step()
        if variant == "decaying" or (variant == "epochs" and step % EPOCH == 0):
            scheduler.step()
        if step == BEFORE:
            saved = {"params": params, "state_dict": optimizer.state_dict()}
            saved["scheduler"] = scheduler and scheduler.state_dict()
            saved = json.loads(json.dumps(saved, default=encode))
    averages = {key: optimizer.state[p].get("ax") for key, p in params.items()}
    return saved | {"end": params} | ({"ax": averages} if name == "asgd" else {})


def encode(tensor):
    array = tensor.numpy(force=True)
    parts = [array.real, array.imag] if array.dtype.kind == "c" else [array]
    return {"parts": np.round(np.float64(parts), 10).tolist()}


def decode(node):
    if list(node) != ["parts"]:
        return node
    real, *imaginary = map(np.array, node["parts"])
    return real + 1j * imaginary[0] if imaginary else real


def recorded():
    return json.loads(RECORDING.read_text(), object_hook=decode)


if __name__ == "__main__":
    import torch

    runs = {"torch": torch.__version__} | {run: record(run) for run in RUNS}
    lines = (f'"{k}":{json.dumps(x, default=encode, separators=",:")}' for k, x in runs.items())
    RECORDING.write_text("{\n" + ",\n".join(lines) + "\n}\n")
