"""The steps of a run that the host drives, compiled, with checks that a replay repeats them."""

import dataclasses
import hashlib
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.meta.adjoint import Adjoint
from gradtx.meta.inputs import strongly_typed
from gradtx.meta.modules import ArrayLeaves
from gradtx.meta.partial import add, only
from gradtx.meta.programs import checksum
from gradtx.meta.scan_step import ScanStep, as_step
from gradtx.meta.step import NOT_REPEATABLE, Arrays
from gradtx.pytrees import PyTree, flatten
from gradtx.pytrees.arithmetic import unwrap_random_key_data


@dataclasses.dataclass
class Checksums:
    """Of each batch so far, and of the carry after it."""

    batches: list[int] = dataclasses.field(default_factory=list)
    carries: list[int] = dataclasses.field(default_factory=list)


class HostLoop:
    """Its carries are lists of arrays, and its steps' batches begin with the arrays of `hyper`."""

    def __init__(
        self, step_fn: Callable[..., PyTree], carry: PyTree, hyper: PyTree, batch_fn: Any
    ) -> None:
        self._step_fn, self._batch_fn = step_fn, batch_fn
        self.carry_shape, self.hyper_shape = ArrayLeaves(carry), ArrayLeaves(hyper)
        self.checksums = Checksums()
        self.steps: dict[Any, ScanStep] = {}
        """One for each shape of batch."""
        self._upcoming: dict[int, tuple[ScanStep, Arrays]] = {}
        start, hypers = self.carry_shape.arrays_of(carry), self.hyper_shape.arrays_of(hyper)
        first = batch_fn(0)
        arrays = [*start, *hypers, *(x for x in jax.tree.leaves(first) if isinstance(x, Array))]
        if any(isinstance(x, jax.core.Tracer) for x in arrays):
            raise TypeError("record runs on the host. Inside jit, grad or vmap, use meta.scan.")
        if not all(x.is_fully_addressable for x in arrays):
            raise ValueError("record needs all of the carry's devices in one process.")
        spread: list[Any] = [x.sharding for x in arrays if len(x.sharding.device_set) > 1]

        def placed(x: Array) -> Array:
            is_stray = spread and len(x.sharding.device_set) == 1
            return jax.device_put(x, spread[0].update(spec=jax.P())) if is_stray else x

        # Copies, here and below, since the user may change or donate an array before a query.
        self.hyper = [placed(strongly_typed(x).copy()) for x in hypers]
        _, start = self._traced(list(map(placed, start)), first)
        start = list(map(strongly_typed, start))
        self.shardings = [x.sharding for x in start]
        self.start = to_host(start)
        self._types = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding) for x in start]
        self._forward = jax.jit(_forward, donate_argnums=1, out_shardings=(self.shardings, None))
        # A checkpoint is passed as it is, since a jitted call places it faster than `device_put`.
        places = None, self.shardings, None, None, None
        self._reverse = jax.jit(
            _reverse, in_shardings=places, static_argnums=0, donate_argnums=(4, 5)
        )
        self.first_step = self._step_for(first)

    def _traced(self, start: Arrays, batch: PyTree) -> tuple[ScanStep, Arrays]:
        (leaves, treedef), count = flatten(batch), len(self.hyper)

        def function(carry: PyTree, given: Arrays) -> tuple[PyTree, Arrays]:
            hyper = self.hyper_shape.build(given[:count])
            return self._step_fn(carry, hyper, treedef.unflatten(given[count:])), []

        step, start = as_step(
            function, self.carry_shape, start, self.hyper + leaves, "record: step_fn"
        )
        if not step.function.is_repeatable:
            raise TypeError(NOT_REPEATABLE)
        return jax.tree.map(lambda x: x if isinstance(x, Array) else jnp.array(x), step), start

    def _step_for(self, batch: PyTree) -> ScanStep:
        leaves, treedef = flatten(batch)
        if (key := (treedef, *map(jax.typeof, leaves))) not in self.steps:
            self.steps[key] = self._traced(self._types, batch)[0]
        return self.steps[key]

    def identity(self) -> dict[str, str]:
        """Digests of all that decides the run, apart from the batches."""

        def digest(arrays: Arrays) -> str:
            return hashlib.sha256(" ".join(map(checksum, arrays)).encode()).hexdigest()

        function = self.first_step.function
        return {
            "carry": digest(self.start),
            "hyper": digest(self.hyper),
            "step_fn": function.program.digest + digest(function.captured),
        }

    def load(self, t: int) -> tuple[ScanStep, Arrays]:
        """Step t and its batch, which must be what it was before."""
        batch, found = self._batch_fn(t), 0
        leaves = [np.array(x) if isinstance(x, np.ndarray) else x for x in jax.tree.leaves(batch)]
        for x in unwrap_random_key_data(leaves):
            found = zlib.crc32(np.ascontiguousarray(x).view(np.uint8).data, found)
        if not _agrees(self.checksums.batches, t, found):
            raise ValueError(
                f"record: batch_fn({t}) is not the batch that was recorded. It must depend on the "
                "step alone, and a directory serves one run only."
            )
        return self._step_for(batch), self.hyper + leaves

    def advance(self, carry: Arrays, start: int, stop: int) -> Iterator[Arrays]:
        """The carry after each step. Each is donated to the next step, as is the first."""
        pending = None
        for t in range(start, stop):
            step, batch = self.load(t)
            carry, mark = self._forward(step, carry, batch)
            # One step behind, so that the device works while the next batch is loaded.
            if pending is not None:
                self._check(t - 1, pending)
            pending = mark
            if t + 1 == stop:
                self._check(t, mark)
            yield carry

    def _check(self, t: int, mark: Array) -> None:
        if not _agrees(self.checksums.carries, t, int(mark)):
            raise RuntimeError(
                f"record: the replay of step {t} does not reproduce the recording. step_fn must be "
                "a pure function, on the same kind of device and version of JAX. On a GPU, set "
                "XLA_FLAGS=--xla_gpu_deterministic_ops=true and record again."
            )

    def is_carry_at(self, t: int, carry: Arrays) -> bool:
        return [int(_jitted_fingerprint(carry))] == self.checksums.carries[t - 1 : t]

    def reverse(
        self, t: int, carry: Arrays, of_carry: Arrays, of_hyper: Arrays, adjoint: Adjoint
    ) -> tuple[Arrays, Arrays, Array]:
        """The cotangents before step t, and the adjoint's norm. Those after it are donated."""
        step, batch = self._upcoming.pop(t) if t in self._upcoming else self.load(t)
        if step.function.callbacks:
            self._check(t, self._forward(step, self.to_device(carry), batch)[1])
        before = self._reverse(adjoint, step, carry, batch, of_carry, of_hyper)
        self._upcoming = {t - 1: self.load(t - 1)} if t else {}  # while the device works
        return before

    def to_device(self, carry: Arrays) -> Arrays:
        """A part of a carry, or of its cotangent, in new buffers."""
        return jax.device_put(carry, only(self.shardings, carry), may_alias=False)


def to_host(arrays: Arrays) -> Arrays:
    return jax.tree.map(np.array, jax.copy_to_host_async(arrays))


def _agrees(recorded: list[int], t: int, found: int) -> bool:
    if t == len(recorded):
        recorded.append(found)
    return recorded[t] == found


def _forward(step: ScanStep, carry: Arrays, batch: Arrays) -> tuple[Arrays, Array]:
    # Else XLA may compute the checksum from a copy of the step that rounds in another way.
    after = lax.optimization_barrier(step.update(carry, None, batch))
    return after, fingerprint(after)


def _reverse(
    adjoint: Adjoint, step: ScanStep, carry: Arrays, batch: Arrays, of_carry: Arrays, total: Arrays
) -> tuple[Arrays, Arrays, Array]:
    # A NumPy array's type lacks the Explicit axes that it has been split along.
    kinds = step.function.result_types[0]
    carry = [
        jax.reshard(x, t.sharding) if any(t.sharding.spec) else x
        for x, t in zip(carry, kinds, strict=True)
    ]
    wanted = None, of_carry, total + [None] * (len(batch) - len(total))
    _, of_carry, of_batch, norm = adjoint.reverse(
        step, (carry, None), batch, wanted, (of_carry, [])
    )
    return of_carry, add(total, of_batch[: len(total)]), jnp.zeros(()) if norm is None else norm


def fingerprint(arrays: Arrays) -> Array:
    """A checksum of the bits, which no order of addition changes."""
    total = jnp.uint32(0)
    for x in arrays:
        for part in (x.real, x.imag) if jnp.iscomplexobj(x) else [x]:
            if jnp.issubdtype(part.dtype, jnp.floating):
                part = lax.bitcast_convert_type(part, f"uint{min(32, jnp.finfo(part.dtype).bits)}")
            bits = part.astype(jnp.uint32)
            total = 31 * total + ((bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)).sum(
                dtype=jnp.uint32
            )
    return total


_jitted_fingerprint = jax.jit(fingerprint)
