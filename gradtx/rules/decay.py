"""Weight decay."""

from typing import Any, ClassVar

from jax import Array

from gradtx.core.fields import hyper
from gradtx.core.hyper import Hyper
from gradtx.core.labels import optional_mask
from gradtx.core.leaf import Leaf
from gradtx.core.link import Link, Node
from gradtx.core.module import static
from gradtx.core.rule import Rule
from gradtx.core.scope import Leaves, Scope


class add_decayed_weights(Rule):
    """g + weight_decay·p, for the leaves that `mask` selects, or for all.

    Before a scaling link this is L2 regularization; after one it is decoupled decay, as in AdamW.
    After the learning rate, which flips the sign, it takes a negative `weight_decay`.
    """

    weight_decay: Hyper = hyper(0.0)
    mask: Any = static(None, convert=optional_mask)

    needs_params: ClassVar[bool] = True

    def direction(self, g: Array, leaf: Leaf) -> Array:
        return g + self.weight_decay * leaf.param

    def touches(self, scope: Scope) -> frozenset[int]:
        if self.weight_decay is None:
            return frozenset()
        return scope.members if self.mask is None else scope.masked(self.mask)

    def prepared(self, fixed: bool) -> Link:
        # A decay that is off should neither ask for the params nor spend time reading them.
        off = fixed and isinstance(self.weight_decay, float) and self.weight_decay == 0
        return self._with(weight_decay=None) if off else self

    def start(self, scope: Scope) -> Any:
        return super().start(scope.only(self.touches(scope)))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        decayed = scope.only(self.touches(scope)).select(grads)
        return grads | super().emit(decayed, node, scope) if decayed else grads


class NonNegativeDecay(add_decayed_weights):
    """Weight decay inside an optimizer, where a negative value is a mistake."""

    weight_decay: Hyper = hyper(0.0, at_least=0)

    @property
    def name(self) -> str:
        return "add_decayed_weights"
