"""Counts of the work in what XLA compiles for one or eight H100s. They need no GPU."""

import collections
import math
import time

import jax
import optax

import gradtx
from benchmarks import losses
from benchmarks.gpu import cases, h100, hlo
from benchmarks.timing import Table
from benchmarks.trees import TREES, describe

_ONE = "bytes", "kernels", "conditionals", "temporaries", "state", "seconds"
_MANY = "GFLOP", "collectives", "exchange", "kernels", "conditionals", "temporaries"
SUITES = {
    "recipes": (cases.RECIPE_CASES | cases.STORAGE_CASES, _ONE),
    "catalogue": (cases.CATALOGUE_CASES, _ONE),
    "matrices": (cases.MATRIX_CASES, ("GFLOP", *_ONE)),
    "devices": (cases.DEVICE_CASES, _MANY),
    "training": (cases.TRAINING_CASES, _ONE),
    "losses": (losses.LOSSES, ("bytes", "kernels", "temporaries")),
}
_DIGITS = {"bytes": 1, "exchange": 1, "temporaries": 2, "state": 1, "seconds": 1}


def measure(case, lib, shapes=None):
    """The counts for one device. Sizes are in bytes for each parameter of the whole tree."""
    kind, sizes = case.mesh
    params = h100.placed(
        shapes or TREES[case.tree], case.dtype, h100.mesh(kind, **sizes), case.spec
    )
    size = sum(x.size for x in jax.tree.leaves(params))
    tx, (params, last) = case.of(lib), case.inputs(lib, params)
    state = h100.initial_state(tx, params, follow_params=lib is optax)
    start = time.process_time()
    program = h100.compiled(case.step(lib, tx), params, state, last)
    seconds, text, memory = (
        time.process_time() - start,
        program.as_text(),
        program.memory_analysis(),
    )
    counts = collections.defaultdict(int, hlo.count(text, case.period))
    held = [
        math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize
        for x in jax.tree.leaves(state)
    ]
    return counts | {
        "bytes": counts["bytes"] / size,
        "exchange": counts["exchange"] / size,
        "GFLOP": counts["flops"] / 1e9,
        "temporaries": memory.temp_size_in_bytes / size,
        "state": (sum(held) - memory.host_output_size_in_bytes) / size,
        "seconds": seconds,
    }


def measure_loss(name, lib, **sizes):
    """The counts for a loss and its gradient. Sizes are in bytes for each element of the output."""
    inputs = [h100.placed(x.shape, x.dtype, h100.mesh()) for x in losses.arguments(name, **sizes)]
    program, size = losses.mean_loss(lib, name).lower(*inputs).compile(), inputs[0].size
    counts = hlo.count(program.as_text())
    temporaries = program.memory_analysis().temp_size_in_bytes / size
    return {**counts, "bytes": counts["bytes"] / size, "temporaries": temporaries}


def _cells(both, columns):
    return [" / ".join(f"{x[k]:,.{_DIGITS.get(k, 0)}f}" for x in both) for k in columns]


def run(suite, trees, only=None):
    chosen, columns = SUITES[suite]
    if suite == "losses":
        table = Table("losses, gradtx / optax", "Loss", *columns)
        for name in only or chosen:
            both = [measure_loss(name, lib) for lib in (gradtx, optax)]
            table.row(f"`{name}`", *_cells(both, columns))
        return
    for tree in [None] if all(case.tree for case in chosen.values()) else trees:
        title = f"{suite}, gradtx / optax" + (f": {describe(tree)}" if tree else "")
        table = Table(title, "Step", *columns)
        for name, case in chosen.items():
            if only and name not in only:
                continue
            case = case._replace(tree=case.tree or tree)
            both = [measure(case, lib) for lib in (gradtx, optax) if case.of(lib) is not None]
            table.row(name, *_cells(both, columns))
