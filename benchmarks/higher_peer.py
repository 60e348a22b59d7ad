"""The MLP's meta-gradient in higher, on torch."""

import importlib.util

import numpy as np

INSTALLED = all(map(importlib.util.find_spec, ("torch", "higher")))


class HigherRun:
    compile_seconds = None

    def __init__(self, model, rate, steps):
        import torch

        layers = []
        for given in model.params:
            layer = torch.nn.Linear(*given["kernel"].shape)
            layer.weight.data = torch.tensor(np.asarray(given["kernel"]).T.copy())
            layer.bias.data = torch.tensor(np.asarray(given["bias"]))
            layers += [layer, torch.nn.Tanh()]
        self.network, self.rate = torch.nn.Sequential(*layers[:-1]), rate
        self.batches = [torch.tensor(np.asarray(x)) for x in model.batches(steps)]
        self.megabytes = self._saved_bytes() / 1e6

    def _saved_bytes(self):
        """What autograd keeps for the backward pass, which is a lower bound on the memory."""
        import torch

        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            self()
        return sum(storage.nbytes() for storage in storages.values())

    def __call__(self):
        import higher
        import torch

        loss = torch.nn.functional.mse_loss
        rate = torch.tensor(self.rate, requires_grad=True)
        adam = torch.optim.Adam(self.network.parameters(), self.rate)
        options = {"copy_initial_weights": False, "override": {"lr": [rate]}}
        with higher.innerloop_ctx(self.network, adam, **options) as (network, optimizer):
            for x, y in zip(*self.batches, strict=True):
                optimizer.step(loss(network(x), y))
            final = loss(network(self.batches[0][0]), self.batches[1][0])
            return torch.autograd.grad(final, [*self.network.parameters(), rate])
