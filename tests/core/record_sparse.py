"""Records torch's steps on sparse gradients: `python -m tests.core.record_sparse`."""

import json
from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("sparse_from_torch.json")
CASES = {
    "sparse_adam": ("SparseAdam", {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01}),
    "adagrad": ("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    "sgd": ("SGD", {"lr": 0.1, "momentum": 0.5}),
}
ROWS = np.array([[0, 3, 3], [1, 3, 5], [5, 5, 5], [4, 0, 1]])
START, *VALUES = np.split(np.random.default_rng(0).standard_normal((18, 2)), range(6, 18, 3))

if __name__ == "__main__":
    import torch

    ends = {}
    for name, (kind, options) in CASES.items():
        table = torch.tensor(START, requires_grad=True)
        optimizer = getattr(torch.optim, kind)([table], **options)
        for rows, values in zip(ROWS, VALUES, strict=True):
            table.grad = torch.sparse_coo_tensor(rows[None], values, START.shape)
            optimizer.step()
        ends[name] = table.tolist()
    PATH.write_text(json.dumps({"torch": torch.__version__, "ends": ends}) + "\n")
