"""A run that is too long or too large for one program, and its meta-gradients."""

import hashlib
import itertools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from tqdm import tqdm

from gradtx.meta.adjoint import Adjoint, as_adjoint
from gradtx.meta.checkpoints import Checkpoints
from gradtx.meta.host_loop import HostLoop, to_host
from gradtx.meta.inputs import as_integer, as_loss
from gradtx.meta.partial import fill, floats, only, vjp
from gradtx.meta.programs import checksum, compiled_once
from gradtx.meta.step import Arrays
from gradtx.meta.traced import Traced, trace
from gradtx.numerics import widen
from gradtx.pytrees import PyTree, zeros_like


def record(
    step_fn: Callable[[PyTree, PyTree, PyTree], PyTree],
    carry: PyTree,
    hyper: PyTree,
    batch_fn: Callable[[int], PyTree],
    *,
    steps: int,
    directory: str | os.PathLike[str] | None = None,
    memory_budget: float | None = None,
    disk_budget: float | None = None,
    progress: bool = True,
) -> "Recording":
    """Runs a loop from the host, and keeps checkpoints from which to differentiate it afterwards.

    Args:
        step_fn: `step_fn(carry, hyper, batch) -> carry`, a pure function. It is jitted here.
        carry: The start, such as the params and the optimizer's state. It may be sharded.
        hyper: Any pytree that all steps read, such as a weight for each example.
        batch_fn: `batch_fn(t) -> batch`, in plain Python. It is called again for each replay, and
            must then give the same batch.
        steps: The number of steps.
        directory: Where Orbax keeps checkpoints. After a kill, the same call goes on from them, and
            so does the same query.
        memory_budget: The bytes of checkpoints in the host's memory. The default is 2 GB, or
            log₂(steps) + 2 carries if that is more. If all carries fit, no step is replayed.
        disk_budget: The bytes in the directory. The default is 20 GB, or log₂(steps) + 5 carries.
        progress: Whether to show progress bars.

    Returns:
        A `Recording`.

    Examples:
        >>> def step(total, weights, t):
        ...     return total + weights[t] * t
        >>> run = gradtx.meta.record(step, 0.0, jnp.ones(3), lambda t: t, steps=3, progress=False)
        >>> float(run.carry), run.grad(lambda total: total)[1].tolist()
        (3.0, [0.0, 1.0, 2.0])

    References:
        Engstrom et al., 2025, https://arxiv.org/abs/2503.13751
    """
    steps = as_integer(steps, "record: steps")
    if not callable(batch_fn):
        raise TypeError("record: batch_fn must be a function from the step to its batch.")
    loop = HostLoop(step_fn, carry, hyper, batch_fn)
    checkpoints = Checkpoints(loop, steps, directory, memory_budget, disk_budget)
    with tqdm(desc="Recording", total=steps, unit="step", disable=not progress) as bar:
        return Recording(loop, checkpoints, checkpoints.record(bar), progress)


class Recording:
    """A finished run of `record`.

    Args:
        *parts: Only `record` makes one.

    Attributes:
        carry: The carry after the last step.
    """

    def __init__(self, *parts: Any) -> None:
        self._loop, self._checkpoints, self._end, self._shows_progress = parts
        self.carry: PyTree = self._loop.carry_shape.build(self._end)

    def grad(
        self,
        query: Callable[[PyTree], Array],
        *,
        adjoint_decay: float = 1.0,
        adjoint_clip: float | None = None,
        report_adjoint: Callable[[np.ndarray], Any] | None = None,
    ) -> tuple[PyTree, PyTree]:
        """The gradient of a function of the last carry.

        Args:
            query: A function from the carry to a scalar.
            adjoint_decay: As for `scan`.
            adjoint_clip: As for `scan`.
            report_adjoint: As for `scan`.

        Returns:
            The gradients with respect to the first carry and to `hyper`, with `None` for the leaves
            that are not floats.
        """
        loop, adjoint = self._loop, as_adjoint("grad", adjoint_decay, adjoint_clip, report_adjoint)
        of_hyper = zeros_like(jax.tree.map(widen, floats(loop.hyper)))
        of_start, of_hyper, norms = self._reversed([self._of_end(query), of_hyper], adjoint)
        if report_adjoint is not None:
            report_adjoint(norms)
        unread = [x if c is None else None for x, c in zip(self._end, of_start, strict=True)]
        of_start = fill(of_start, zeros_like(floats(unread)))
        of_hyper = jax.tree.map(lambda g, x: g.astype(x.dtype), of_hyper, floats(loop.hyper))
        return loop.carry_shape.build_part(of_start), loop.hyper_shape.build_part(of_hyper)

    def _of_end(self, query: Callable[[PyTree], Array]) -> Arrays:
        """The query's gradient, for the leaves that it can ever reach."""
        loop, end = self._loop, self._end
        traced = trace(lambda end: as_loss(query(loop.carry_shape.build(end)), "grad: query"), end)
        live = floats(
            [x if flag else None for x, flag in zip(end, traced.reads(True), strict=True)]
        )
        read = live
        # Each shape of batch has its own step, and each may read what another writes.
        for step in len(loop.steps) * list(loop.steps.values()):
            live = step.needed_part(end, live, [])
        return loop.to_device(compiled_once(_gradient)(traced, end, read, live))

    def _reversed(self, adjoints: list[Arrays], adjoint: Adjoint) -> tuple[Arrays, Arrays, Any]:
        """It takes over the arrays in `adjoints`, and saves its progress at each kept step."""
        loop, kept, directory = self._loop, self._checkpoints.kept, self._checkpoints.directory
        of_carry, of_hyper, norms = *adjoints, np.zeros(kept[-1], np.float32)
        adjoints.clear()
        done, count = kept[-1], len(of_carry)
        if directory:
            like = [*to_host(of_carry), *to_host(of_hyper), norms]
            known = repr((adjoint, [x if x is None else checksum(x) for x in like]))
            name = f"query-{hashlib.sha256(known.encode()).hexdigest()[:16]}"
            for t in kept[1:-1]:
                if found := directory.load(f"{name}-{t}", like):
                    of_carry, done, norms = loop.to_device(found[:count]), t, np.array(found[-1])
                    places = jax.tree.map(lambda x: x.sharding, of_hyper)
                    of_hyper = jax.device_put(found[count:-1], places, may_alias=False)
                    break
            del like

        hidden = not self._shows_progress
        with tqdm(
            desc="Reversing", total=kept[-1], initial=kept[-1] - done, unit="step", disable=hidden
        ) as bar:
            for stop, start in itertools.pairwise(t for t in reversed(kept) if t <= done):
                for t, carry in self._checkpoints.backwards(start, stop):
                    of_carry, of_hyper, norms[t] = loop.reverse(
                        t, carry, of_carry, of_hyper, adjoint
                    )
                    del carry
                    bar.update()
                if directory and start:
                    directory.save(f"{name}-{start}", [*to_host([*of_carry, *of_hyper]), norms])
                if directory:
                    directory.remove(f"{name}-*", keep=f"{name}-{start}")
        return of_carry, of_hyper, norms


def _gradient(query: Traced, end: Arrays, read: Arrays, live: Arrays) -> Arrays:
    one = jnp.ones((), query.result_types.dtype)
    return fill(vjp(query, end, read, one), zeros_like(only(end, live)))
