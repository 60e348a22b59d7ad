"""Moving arrays between the host's memory and the device's.

The driver fetches the state as it enters a step, and `Placement` sends it back. XLA puts each
transfer beside its kernel, so only a few leaves are on the device at a time.
"""

from typing import Any

import jax

from gradtx.pytrees import PyTree


def to_device(tree: PyTree) -> PyTree:
    return _moved(tree, jax.memory.Space.Device)


def to_host(tree: PyTree) -> PyTree:
    return _moved(tree, jax.memory.Space.Host)


def is_on_host(x: PyTree) -> bool:
    return isinstance(x, jax.Array) and jax.typeof(x).memory_space == jax.memory.Space.Host


def _moved(tree: PyTree, space: Any) -> PyTree:
    """A scalar is not worth a transfer, and stays on the device."""
    return jax.tree.map(lambda x: jax.device_put(x, space) if getattr(x, "ndim", 0) else x, tree)
