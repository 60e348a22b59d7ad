"""Any function from a carry and a batch to the next carry and a report, as a step."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.interpreters.ad import zeros_like_aval

from gradtx.backend.shards import varying_along
from gradtx.meta.inputs import strongly_typed
from gradtx.meta.modules import ArrayLeaves
from gradtx.meta.partial import fill, floats, only, perturbed, vjp
from gradtx.meta.step import Arrays, Run, Step, require_repeated
from gradtx.meta.traced import trace
from gradtx.pytrees import PyTree, global_norm


class ScanStep(Step):
    """Its `function` is `(carry, batch) -> (carry, report)`, and all of those are lists.

    It has an evaluation only if it has callbacks: a number by which to tell that they repeat.
    """

    def forward(self, carry: Arrays, batch: Arrays) -> tuple[Arrays, Any, Any]:
        after, report = self.function(carry, batch)
        size = global_norm(floats((after, report))) if self.function.callbacks else None
        return after, size, report

    def update(self, carry: Arrays, evaluation: Any, batch: Arrays) -> Arrays:
        return self.function(carry, batch)[0]

    def evaluate(self, carry: Arrays, batch: Arrays) -> Any:
        return self.forward(carry, batch)[1] if self.function.callbacks else None

    def blank_evaluation(self, carry: Arrays) -> Any:
        if not self.function.callbacks:
            return None
        return global_norm(floats(jax.tree.map(zeros_like_aval, self.function.result_types)))

    def backward_pass(self, carry: Arrays, batch: Arrays, wanted: Run) -> Any:
        point = self, carry, batch
        part = only(point, (wanted.step, self.perturbed_part(point, wanted), wanted.batches))
        return jax.vjp(lambda part: floats(_apply(fill(part, point))), part)[1]

    def perturbed_part(self, point: PyTree, wanted: Run) -> Arrays:
        """The part of the carry that depends, at some step, on the part `wanted` of a run."""
        of_step, part, of_batch = wanted
        while True:
            wider = fill(perturbed(lambda p: _apply(p)[0], point, (of_step, part, of_batch)), part)
            if len(jax.tree.leaves(wider)) == len(jax.tree.leaves(part)):
                return part
            part = wider

    def needed_part(self, carry: Arrays, of_end: Arrays, of_reports: PyTree) -> Arrays:
        """The part of the carry that can reach a cotangent."""
        live = [c is not None for c in of_end]
        reported = [c is not None for c in of_reports]
        while True:
            read = self.function.reads((live, reported))
            if (wider := [a or b for a, b in zip(live, read, strict=False)]) == live:
                return floats([x if flag else None for x, flag in zip(carry, live, strict=True)])
            live = wider

    def live_part(self, run: Run, wanted: Run, cotangents: PyTree) -> Arrays:
        point = self, run.start, [x[0] for x in run.batches]
        return only(self.needed_part(run.start, *cotangents), self.perturbed_part(point, wanted))

    def reverse(
        self, carry: Arrays, evaluation: Any, batch: Arrays, wanted: PyTree, cotangents: PyTree
    ) -> tuple[Self, Arrays, Arrays]:
        if evaluation is not None:
            leaves, treedef = jax.tree.flatten(cotangents)
            again = self.evaluate(carry, batch)
            cotangents = jax.tree.unflatten(treedef, require_repeated(leaves, evaluation, again))
        return vjp(_apply, (self, carry, batch), wanted, cotangents)


def _apply(point: tuple[ScanStep, Arrays, Arrays]) -> tuple[Arrays, Arrays]:
    return point[0].function(*point[1:])


def as_step(
    function: Callable[[PyTree, Arrays], tuple[PyTree, Arrays]],
    shape: ArrayLeaves,
    start: Arrays,
    batch: Arrays,
    what: str,
) -> tuple[ScanStep, Arrays]:
    """The step, and the start in the types that it returns. As in `lax.scan`, weak types adapt."""

    def flat(carry: Arrays, batch: Arrays) -> tuple[Arrays, Arrays]:
        after, report = function(shape.build(carry), batch)
        return jax.tree.map(strongly_typed, (shape.arrays_of(after, what), report))

    def adapted(x: Any, kind: Any) -> Any:
        x = x.astype(jnp.result_type(x, kind.dtype)) if jax.typeof(x).weak_type else x
        return varying_along(x, kind.manual_axis_type.varying)

    while True:
        traced = trace(flat, start, batch)
        kinds = traced.result_types[0]
        settled = list(map(adapted, start, kinds))
        if list(map(jax.typeof, settled)) == list(map(jax.typeof, start)):
            break
        start = settled
    for name, x, kind in zip(shape.names, start, kinds, strict=True):
        if (x.shape, x.dtype) != (kind.shape, kind.dtype):
            before = jax.typeof(x).str_short()
            raise TypeError(f"{what} changed carry{name} from {before} to {kind.str_short()}.")
    return ScanStep(traced), start
