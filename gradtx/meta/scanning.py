"""Any loop as one differentiable call."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.meta.inputs import count_steps, first_batch
from gradtx.meta.modules import ArrayLeaves
from gradtx.meta.scan_step import as_step
from gradtx.meta.step import Arrays, Run
from gradtx.meta.sweep import differentiable_scan
from gradtx.pytrees import PyTree, flatten


def scan(
    f: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    init: PyTree,
    xs: PyTree = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    truncate: int | None = None,
    memory_budget: float | None = None,
    adjoint_decay: float = 1.0,
    adjoint_clip: float | None = None,
    report_adjoint: Callable[[np.ndarray], Any] | None = None,
) -> tuple[PyTree, PyTree]:
    """`jax.lax.scan`, with a reverse pass that keeps a few checkpoints and replays the rest.

    Args:
        f: `f(carry, x) -> (carry, y)`. Derivatives also reach whatever it closes over.
        init: The first carry. Leaves that are not numbers, and a module's Python numbers, must
            come back as they are.
        xs: A tree of arrays with the steps on axis 0.
        length: The number of steps, if there are no `xs`.
        reverse: Whether to go from the last `x` to the first.

    Returns:
        The last carry, and the stacked `y`s.

    Examples:
        >>> def power(x):
        ...     return gradtx.meta.scan(lambda c, _: (c * x, None), 1.0, length=10)[0]
        >>> float(jax.grad(power)(2.0))
        5120.0

    References:
        Griewank, 1992, https://doi.org/10.1080/10556789208805505
    """
    steps, shape = count_steps("scan", xs, length, ("xs", "length")), ArrayLeaves(init)
    leaves, x_shape = flatten(xs)
    y_shapes = []

    def function(carry: PyTree, x: Arrays) -> tuple[PyTree, Arrays]:
        returned = f(carry, x_shape.unflatten(x))
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError("scan: f must return a pair, (carry, y).")
        y, y_shape = flatten(returned[1])
        y_shapes.append(y_shape)
        return returned[0], y

    def in_order(arrays: Arrays) -> Arrays:
        return [jnp.flip(x, 0) if reverse else jnp.asarray(x) for x in arrays]

    data = in_order(leaves)
    step, start = as_step(function, shape, shape.arrays_of(init), first_batch(data), "scan: f")
    options = truncate, memory_budget, adjoint_decay, adjoint_clip, report_adjoint
    end, ys = differentiable_scan("scan", Run(step, start, data), steps, *options)
    return shape.build(end), jax.tree.unflatten(y_shapes[-1], in_order(ys))
