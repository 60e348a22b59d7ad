"""A weight for each batch of an MLP, scored by bergson's MAGIC on torch."""

import contextlib
import importlib.util
import io
import tempfile

import numpy as np

from benchmarks.timing import seconds

INSTALLED = importlib.util.find_spec("bergson") is not None


def run(params, data, steps):
    """The seconds of a training, a recording and a query, and the scores."""
    import torch
    import torchopt
    from bergson.magic import BackwardState, Trainer

    class Network(torch.nn.Sequential):
        def forward(self, input_ids, labels, example_weight):
            return example_weight * ((super().forward(input_ids) - labels) ** 2).mean()

    class Stream:
        weights, device = torch.ones(len(data[0]), requires_grad=True), "cpu"

        def __len__(self):
            return steps

        def __getitem__(self, t):
            x, y = (torch.tensor(part[t % len(part)]) for part in data)
            return {"input_ids": x, "labels": y, "example_weight": self.weights[t % len(data[0])]}

    def start():
        layers = []
        for given in params:
            layers += [layer := torch.nn.Linear(*given["kernel"].shape), torch.nn.Tanh()]
            layer.weight.data = torch.tensor(np.asarray(given["kernel"]).T.copy())
            layer.bias.data = torch.tensor(np.asarray(given["bias"]))
        return Trainer.initialize(Network(*layers[:-1]), torchopt.adam(1e-3, eps_root=1e-12))

    stream, found = Stream(), {}

    def train(**options):
        trainer, state = start()
        found.update(trainer=trainer, state=trainer.train(state, stream, inplace=True, **options))

    def query(directory):
        trainer, state = found["trainer"], found["state"]
        with state.activate(trainer.model) as leaves:
            slopes = torch.autograd.grad(trainer.model(**stream[0]), list(leaves.values()))
        moments = state.differentiable_tensors()[len(leaves) :]
        zeros = list(map(torch.zeros_like, moments)), torch.zeros_like(stream.weights)
        end = BackwardState(dict(zip(leaves, slopes, strict=True)), *zeros)
        found["scores"] = trainer.backward(directory, stream, end, state, inplace=True).weight_grads

    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stderr(io.StringIO()):
        training, recording = seconds(train), seconds(lambda: train(save_dir=directory))
        return training, recording, seconds(lambda: query(directory)), found["scores"].numpy()
