"""The same recipes on torch's fastest optimizers: fused where there is one, and else foreach."""

import importlib.util

import jax
import numpy as np

from benchmarks.recipes import RATE, WINDOW

INSTALLED = importlib.util.find_spec("torch") is not None


def has(recipe):
    return INSTALLED and any(name in recipe for name in ("AdamW", "RMSprop", "Adadelta", "Muon"))


class TorchRun:
    def __init__(self, recipe, params, grads):
        import torch

        self.torch, self.recipe, self.calls = torch, recipe, 0
        self.on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
        device = "cuda" if self.on_gpu else "cpu"

        def tensors(tree):
            return [torch.tensor(np.asarray(x), device=device) for x in jax.tree.leaves(tree)]

        self.tensors, self.grads = tensors(params), tensors(grads)
        for param, grad in zip(self.tensors, tensors(grads), strict=True):
            param.grad = grad
        if recipe == "centered RMSprop":
            options = {"alpha": 0.9, "centered": True, "momentum": 0.9, "foreach": True}
            self.optimizer = torch.optim.RMSprop(self.tensors, RATE, **options)
        elif recipe == "Adadelta":
            self.optimizer = torch.optim.Adadelta(self.tensors, 1.0, foreach=True)
        elif "Muon" in recipe:
            self.optimizer = torch.optim.Muon(self.tensors, RATE, weight_decay=0)
        else:
            self.optimizer = torch.optim.AdamW(self.tensors, RATE, weight_decay=0.1, fused=True)

    @property
    def comparable(self):
        """torch's RMSprop has ε outside the root, so it goes another way at the same cost."""
        return self.recipe != "centered RMSprop"

    @property
    def params(self):
        return [tensor.cpu().numpy() for tensor in self.tensors]

    def start(self):
        if self._is_due():
            if "clip" in self.recipe:
                self.torch.nn.utils.clip_grad_norm_(self.tensors, 1.0, foreach=True)
            self.optimizer.step()

    def __call__(self):
        self.start()
        if self.on_gpu:
            self.torch.cuda.synchronize()

    def _is_due(self):
        if "finite" in self.recipe:
            return self.torch.nn.utils.get_total_norm(self.grads, foreach=True).isfinite()
        if "accumulate" not in self.recipe:
            return True
        seen, self.calls = self.calls % WINDOW + 1, self.calls + 1
        self.torch._foreach_lerp_([p.grad for p in self.tensors], self.grads, 1 / seen)
        return seen == WINDOW
