"""Measuring, clipping and decaying the cotangent that a reverse pass carries from step to step."""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.meta.partial import fill, floats
from gradtx.meta.step import Arrays, Step
from gradtx.numerics import refuse_derivatives, straight_through
from gradtx.pytrees import PyTree, global_norm

_NOT_LINEAR = "adjoint_clip is not linear, so it serves a first derivative in reverse mode only."


class Adjoint(NamedTuple):
    decay: float = 1.0
    clip: float = math.inf
    is_reported: bool = False

    def entering(self, carry: PyTree) -> PyTree:
        """A step's carry, whose derivatives do in plain JAX what `reverse` does."""
        if self.clip < math.inf:
            return refuse_derivatives(carry, _NOT_LINEAR)
        if self.decay == 1:
            return carry
        faded = jax.tree.map(lambda x: straight_through(x, self.decay * x), floats(carry))
        return fill(faded, carry)

    def reverse(
        self, step: Step, checkpoint: PyTree, batch: Arrays, wanted: PyTree, cotangents: PyTree
    ) -> tuple[Any, Any, Arrays, Array | None]:
        """`step.reverse`, and the norm of the carry's cotangent before it is changed."""
        carry, evaluation = checkpoint
        of_step, of_carry, of_batch = step.reverse(carry, evaluation, batch, wanted, cotangents)
        is_measured = self.is_reported or self.clip < math.inf
        norm = global_norm(step.trained_part(of_carry)) if is_measured else None
        factor: Any = self.decay
        if norm is not None and self.clip < math.inf:
            factor = self.clip / jnp.maximum(norm, self.clip / self.decay)
        if self.clip < math.inf or self.decay != 1:
            of_carry = jax.tree.map(lambda x: (factor * x).astype(x.dtype), of_carry)
        return of_step, of_carry, of_batch, norm


def as_adjoint(name: str, decay: Any, clip: Any, report: Callable[..., Any] | None) -> Adjoint:
    if not isinstance(decay, numbers.Real) or not 0 < float(decay) <= 1:
        raise ValueError(f"{name}: adjoint_decay must be a Python number in (0, 1], got {decay}.")
    if clip is not None and (not isinstance(clip, numbers.Real) or not float(clip) > 0):
        raise ValueError(f"{name}: adjoint_clip must be a positive Python number, got {clip}.")
    if not (report is None or callable(report)):
        raise TypeError(f"{name}: report_adjoint must be a function of the norms, got {report!r}.")
    return Adjoint(float(decay), math.inf if clip is None else float(clip), report is not None)
