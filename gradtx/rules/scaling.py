"""Rules without state that multiply, negate or conjugate the gradient."""

from dataclasses import KW_ONLY
from typing import ClassVar

import jax.numpy as jnp
from jax import Array

from gradtx.core.fields import hyper
from gradtx.core.hyper import Hyper
from gradtx.core.leaf import Leaf
from gradtx.core.link import Node, Role
from gradtx.core.module import static
from gradtx.core.rule import Rule
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation

ASCENT_HINT = "For gradient ascent, put gradtx.scale(-1) first in the chain."


class identity(GradientTransformation):
    """Passes the gradient on."""

    takes_rows = True

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return grads


class set_to_zero(Rule):
    """Outputs zeros. Later links still act on them; to hold a leaf still, use `freeze`."""

    role: ClassVar[Role] = Role.ZERO

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return jnp.zeros_like(g)


class conjugate(Rule):
    """Turns what `jax.grad` returns for a complex leaf into the direction of steepest ascent.

    Put it first in any chain that trains complex params.

    >>> tx = gradtx.chain(gradtx.conjugate(), gradtx.sgd(0.5))
    >>> z = jnp.array(1 + 1j)
    >>> grad = jax.grad(lambda z: (z * z.conj()).real)(z)
    >>> gradtx.apply_updates(z, tx.update(grad, tx.init(z), z)[0]).item()
    0j
    """

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return g.conj()


class negate(Rule):
    """−g. Unlike `scale(-1)`, it has no number that a meta-gradient could move."""

    @property
    def flips_sign(self) -> bool | None:
        return True

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return -g


class descend(negate):
    """−g, for a recipe whose direction already has the length of a step."""

    role: ClassVar[Role] = Role.RATE


class scale(Rule):
    """step_size·g."""

    step_size: Hyper = hyper()

    role: ClassVar[Role] = Role.SCALE

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return self.step_size * g


class scale_by_schedule(Rule):
    """step_size_fn(n)·g, where n is the number of updates made so far."""

    step_size_fn: Hyper = hyper()

    role: ClassVar[Role] = Role.SCALE

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return self.step_size_fn * g


class ScaleByLearningRate(Rule):
    learning_rate: Hyper = hyper(at_least=0, hint=ASCENT_HINT)
    _: KW_ONLY
    flip_sign: bool = static(True)

    role: ClassVar[Role] = Role.RATE

    @property
    def flips_sign(self) -> bool | None:
        return self.flip_sign

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return (-self.learning_rate if self.flip_sign else self.learning_rate) * g


def scale_by_learning_rate(
    learning_rate: Hyper = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """−learning_rate·g: the link that turns a direction into a step. With no rate, `identity`."""
    if learning_rate is None:
        return identity()
    return ScaleByLearningRate(learning_rate, flip_sign=flip_sign)


class scale_by_inverse_time(Rule):
    """g/(1 + (t − 1)·lr_decay)."""

    lr_decay: Hyper = hyper(at_least=0)

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return g / (1 + (leaf.time - 1) * self.lr_decay)
