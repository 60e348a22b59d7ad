"""Times gradtx beside optax, and beside torch if it is installed, on the device that JAX finds."""

import argparse
import importlib.metadata
import inspect
import os

import jax

from benchmarks import (
    catalogue,
    eager,
    finetune,
    interfaces,
    losses,
    meta,
    overheads,
    recording,
    state,
    step,
    torch_peer,
    training,
)
from benchmarks.trees import TREES

TREE_SUITES = {
    "step": step.run,
    "catalogue": catalogue.run,
    "eager": eager.run,
    "interfaces": interfaces.run,
    "training": training.run,
    "overheads": overheads.run,
    "storage": state.run_storage,
}
SUITES = TREE_SUITES | {
    "meta": meta.run,
    "horizon": meta.run_horizon,
    "methods": meta.run_methods,
    "record": recording.run,
    "finetune": finetune.run,
    "growth": overheads.run_growth,
    "sparse": state.run_sparse,
    "quantized": state.run_quantized_training,
    "losses": losses.run,
    "import": losses.run_import,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--trees", nargs="+", choices=TREES, default=["transformer"])
    parser.add_argument("--rounds", type=int, default=7, help="timed turns for each contestant")
    parser.add_argument("--cpu-devices", type=int, default=2, help="for pmap and sharding")
    parser.add_argument("--only", nargs="+", help="the rows to run, in suites that have many")
    parser.add_argument("--dtype", default="float32", help="of the leaves in the step suite")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.cpu_devices)

    packages = ["jax", "optax"] + ["torch"] * torch_peer.INSTALLED
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages)
    print(
        f"{jax.device_count()} × {jax.devices()[0].device_kind}, {os.cpu_count()} cores; {versions}"
    )
    for suite in args.suites:
        taken = inspect.signature(SUITES[suite]).parameters
        options = {name: getattr(args, name) for name in ("only", "dtype") if name in taken}
        if suite in TREE_SUITES:
            for tree in args.trees:
                SUITES[suite](tree, args.rounds, **options)
        else:
            SUITES[suite](args.rounds, **options)


if __name__ == "__main__":
    main()
