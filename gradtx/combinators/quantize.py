"""A state in fewer bits."""

import numbers
from collections.abc import Iterator
from typing import Any

import jax

from gradtx.core.link import Link, Role, first_node
from gradtx.core.module import static
from gradtx.core.quantized import SMALLEST_LEAF
from gradtx.core.scope import Scope
from gradtx.core.transformation import Wrapper


def _as_bits(bits: Any) -> int:
    if not isinstance(bits, numbers.Integral) or bits not in (8, 16):
        raise ValueError(f"must be 8 or 16, got {bits!r}.")
    return int(bits)


class quantize_state(Wrapper):
    """Stores `inner`'s moments in 8 or 16 bits an element, with a scale for each block.

    Arithmetic stays in float32, and rounding is dithered, so slow averages keep moving.
    Leaves of under 4,096 elements stay whole, as do complex ones, copies of the params, totals of
    gradients and the statistics of matrices. It cannot be differentiated through.

    >>> state = gradtx.quantize_state(gradtx.adam(1e-3), bits=8).init(jnp.zeros((256, 256)))
    >>> round(sum(x.nbytes for x in jax.tree.leaves(state)) / 256**2, 3)
    2.125
    """

    bits: int = static(8, convert=_as_bits)

    def routes(self, scope: Scope) -> list[Scope]:
        return [scope.replace(bits=self.bits)]

    def start(self, scope: Scope) -> Any:
        for link, its in _with_scopes(self, scope):
            if link.role is Role.UNKNOWN and any(
                x.size >= SMALLEST_LEAF for x in jax.tree.leaves(first_node(link, its))
            ):
                raise scope.error(
                    f"{link.name} is no gradtx rule, so its state cannot be quantized."
                )


def _with_scopes(link: Link, scope: Scope) -> Iterator[tuple[Link, Scope]]:
    yield link, scope
    for pair in zip(link.parts, link.scopes(scope), strict=True):
        yield from _with_scopes(*pair)
