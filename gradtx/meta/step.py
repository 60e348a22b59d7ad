"""What a loop needs of one step, in order to run it, replay it and reverse it."""

from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from jax import Array, lax

from gradtx.core.module.base import Module, data, required
from gradtx.meta.runtime import require
from gradtx.meta.traced import Traced
from gradtx.numerics import safe_divide
from gradtx.pytrees import PyTree

Arrays = list[Any]

NOT_REPEATABLE = (
    "A derivative replays steps, but the step gets other values from a callback each time. Pass "
    "the data as batches, or make the callback a pure function of the batch."
)


class Step(Module):
    """Base class. A checkpoint holds a carry, and the step's *evaluation* at that carry.

    The evaluation is whatever is costly and small, such as a gradient. A step's *report* is what
    the loop stacks.
    """

    function: Traced = required(data())
    """The user's function, of a carry and a batch."""

    passes_kept: ClassVar[int] = 1
    """How many times the size of `backward_pass` a reverse step holds."""

    def forward(self, carry: Any, batch: Arrays) -> tuple[Any, Any, Any]:
        """The next carry, the evaluation and the report."""
        raise NotImplementedError

    def update(self, carry: Any, evaluation: Any, batch: Arrays) -> Any:
        """The next carry, from a checkpoint."""
        raise NotImplementedError

    def evaluate(self, carry: Any, batch: Arrays) -> Any:
        raise NotImplementedError

    def blank_evaluation(self, carry: Any) -> Any:
        """Arrays in the types of an evaluation."""
        raise NotImplementedError

    def live_part(self, run: "Run", wanted: "Run", cotangents: PyTree) -> Any:
        """The floats of the carry that need a cotangent. A needless 0 could meet an infinity."""
        raise NotImplementedError

    def reverse(
        self, carry: Any, evaluation: Any, batch: Arrays, wanted: PyTree, cotangents: PyTree
    ) -> tuple[Self, Any, Arrays]:
        """The cotangents of the part `wanted` of `(self, carry, batch)`."""
        raise NotImplementedError

    def trained_part(self, carry: Any) -> Any:
        """The part of a carry, or of its cotangent, that is measured."""
        return carry

    def backward_pass(self, carry: Any, batch: Arrays, wanted: "Run") -> Any:
        """A tree of what one backward pass keeps, for the part `wanted` of a run."""
        raise NotImplementedError

    def __call__(self, carry: Any, batch: Arrays) -> tuple[Any, Any]:
        return self.forward(carry, batch)[::2]


class Run(NamedTuple):
    """Everything that a run can be differentiated with respect to."""

    step: Any
    start: Any
    batches: Arrays


def require_repeated(arrays: Arrays, first: Array, again: Array) -> Arrays:
    """`arrays`, which cannot be computed without the check that a number came out the same."""
    first, again = lax.stop_gradient((first, again))
    gap = jnp.where(jnp.isfinite(first), safe_divide(abs(again - first), abs(first)), 0)
    return require(arrays, gap, float(jnp.finfo(gap.dtype).eps) ** 0.5, NOT_REPEATABLE)
