"""Combinators that correct another transformation's output, leaf by leaf."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from gradtx.core.fields import hyper
from gradtx.core.hyper import Hyper
from gradtx.core.leaf import Leaf
from gradtx.core.module import FieldError, data, static
from gradtx.core.rule import Rule
from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.numerics import norm, safe_divide, sign, total, whole_size


class graft(Rule):
    """`inner`'s output, with each leaf at the length of `magnitude`'s (Agarwal et al., 2020).

    So a new direction can use a rate and a schedule that were tuned for another optimizer. If
    `magnitude` has a learning rate and `inner` is a bare direction, the result is negated, to be
    a step. `flip` overrides that, and is needed where it cannot be told, as for optax's links.

    >>> tx = gradtx.graft(gradtx.scale_by_sign(), gradtx.sgd(0.5))
    >>> print(tx.update(jnp.array([2.0, -14.0]), tx.init(jnp.zeros(2)))[0].round(3))
    [-5.  5.]
    """

    inner: GradientTransformation = data(convert=as_transformation)
    magnitude: GradientTransformation = data(convert=as_transformation)
    _: KW_ONLY
    flip: bool | None = static(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        signs = self.inner.flips_sign, self.magnitude.flips_sign
        if self.flip is None and None in signs:
            raise FieldError(self.name, "flip", "must be given: whether to negate inner's output.")
        if self.flip is None:
            vars(self)["flip"] = signs == (False, True)

    @property
    def flips_sign(self) -> bool | None:
        return None if self.inner.flips_sign is None else self.inner.flips_sign != self.flip

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return {"ratio": safe_divide(norm(leaf.magnitude), norm(leaf.inner))}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return (-leaf.ratio if self.flip else leaf.ratio) * leaf.inner


class cautious(Rule):
    """`inner`'s output, without the elements that go against the gradient (Liang et al., 2024).

    The others are divided by their share of the leaf, which counts as at least `eps`. To keep
    weight decay out of it, wrap the direction, as in `cautious(scale_by_adam())`.

    Args:
        inner: An optimizer or a direction.
        eps: See above.
        makes_steps: Whether `inner` points downhill. It is needed only where that cannot be told,
            as for optax's transformations.
    """

    inner: GradientTransformation = data(convert=as_transformation)
    eps: Hyper = hyper(1e-3, at_least=0)
    _: KW_ONLY
    makes_steps: bool | None = static(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.makes_steps is None:
            vars(self)["makes_steps"] = self.inner.flips_sign
        if self.makes_steps is None:
            raise FieldError(self.name, "makes_steps", f"must be given for {self.inner.name}.")

    def agrees(self, g: Array, leaf: Leaf) -> Array:
        # Signs, since the product of two small numbers may underflow.
        agreement = (sign(leaf.inner) * sign(g).conj()).real
        return agreement < 0 if self.makes_steps else agreement > 0

    def accumulate(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        return {"share": total(self.agrees(g, leaf).astype(self.eps.dtype)) / max(whole_size(g), 1)}

    def direction(self, g: Array, leaf: Leaf) -> Array:
        boost = safe_divide(1, jnp.maximum(leaf.share, self.eps))
        return jnp.where(self.agrees(g, leaf), boost * leaf.inner, 0)
