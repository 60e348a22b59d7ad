"""Links made from a user's functions of whole trees."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
from jax import Array

from gradtx.combinators.chain import chain
from gradtx.core.link import Node, Role
from gradtx.core.module import static
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation
from gradtx.numerics import widen
from gradtx.tree import PyTree


class stateless(GradientTransformation):
    """The link that outputs `f(updates, params)`. `params` is `None` if `update` got none."""

    f: Callable[[PyTree, PyTree], PyTree] = static()

    role: ClassVar[Role] = Role.UNKNOWN

    @property
    def tree_wide(self) -> bool:
        return True

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        result = scope.only(grads).on_trees(self.name, self.f, grads)
        return scope.leaves(result, grads, f"the result of {self.name}")


class stateless_with_tree_map(GradientTransformation):
    """The link that outputs `f(update, param)` for each leaf."""

    f: Callable[[Array, Any], Array] = static()

    role: ClassVar[Role] = Role.UNKNOWN

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        def call(grad: Leaves, param: Leaves) -> Leaves:
            return {i: self.f(*jax.tree.map(widen, (g, param.get(i)))) for i, g in grad.items()}

        params = scope.params or {}
        each = [({i: g}, {i: params.get(i)}) for i, g in grads.items()]
        return dict(scope.on_whole_leaves(self.name, call, *pair).popitem() for pair in each)


class _IgnoredArguments(GradientTransformation):
    takes_rows = True

    def takes(self, keyword: str) -> bool:
        return True

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return grads


def with_extra_args_support(tx: Any) -> GradientTransformation:
    """`tx`, ignoring the keyword arguments of `update` that it has no use for."""
    return chain(tx, _IgnoredArguments())
