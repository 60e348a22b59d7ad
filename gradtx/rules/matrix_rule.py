"""Rules that are written as the maths of a stack of matrices.

Matrices of one shape are stacked, whichever leaves they come from. On several devices the stack is
split along its first axis, so each matrix is worked on by one device, with no exchange in between.
"""

import functools
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.backend.stacks import with_auto_axes
from gradtx.core.context import Context
from gradtx.core.leaf import Leaf
from gradtx.core.protocol import Node
from gradtx.core.rule import Rule
from gradtx.core.storage.slots import Slot
from gradtx.core.trees.layout import Leaves
from gradtx.rules.matrices import HasMatrices
from gradtx.rules.matrix_batches import Operand, plan_batches, run_stages


class StackSlot(Slot):
    """A slot that holds one matrix for each of its leaf's."""

    is_stack = True


class MatrixRule(Rule, HasMatrices):
    """Base class. `accumulate` does what is elementwise, and these methods follow on stacks:

    1. `accumulate_stacks`, which returns new slots, and as `due` which matrices need a refresh.
    2. `refresh`, which returns new slots. One conditional around it serves all leaves.
    3. `precondition`.

    Each is optional, and one returns the `result` that `direction` gets. Their `leaf` has the
    `StackSlot`s, and what `operands` returns.
    """

    if TYPE_CHECKING:  # Each subclass has this field, where its signature needs it.
        _: KW_ONLY
        weight_dimension_numbers: Any = None

    returns = "direction"
    supports_sparse = False

    def split(self, x: Array) -> Array:
        """An array of the leaf's shape, as a stack."""
        axes = self.weight_dimension_numbers
        return axes.split(x).reshape(axes.sizes(x.shape))

    def join(self, stack: Array, shape: tuple[int, ...]) -> Array:
        """The inverse of `split`."""
        return self.weight_dimension_numbers.join(stack, shape)

    def operands(self, g: Array, leaf: Leaf) -> dict[str, Array]:
        """The arrays to stack, from those that `accumulate` handed on. They include `g`."""
        return {"g": g} | leaf.others

    def update_state(self, grads: Leaves, node: Node, ctx: Context) -> Node:
        if ctx.shards:
            ctx.shards.refuse(ctx.plan, _matrices(grads, ctx))
        return super().update_state(grads, node, ctx)

    def accumulate_leaves(
        self, calls: dict[int, tuple[Self, Array, Leaf]], ctx: Context
    ) -> dict[int, tuple[dict[str, Any], dict[str, Any]]]:
        results = super().accumulate_leaves(calls, ctx)
        grads = {i: calls[i][1] for i in _matrices(calls, ctx)}
        names = [name for name, slot in self.slots().items() if slot.is_stack]
        keys, operands = [], []
        for i, rule in self._bind(grads, ctx.replace(stacked={})).items():
            slots, handed = results[i]
            arrays = grads[i], handed, {name: slots[name] for name in names}
            # The two parts of a complex leaf are two operands.
            for part in range(2) if i in ctx.stacked else [...]:
                own = jax.tree.map(lambda x, n=part: x if n is ... else x[n], arrays)
                keys.append((i, part))
                operands.append(Operand(rule, calls[i][2].step, *own))
        stages = functools.partial(run_stages, batches=plan_batches(operands, ctx))
        like = [x.slots | {"result": x.g} for x in operands]
        done = dict(zip(keys, with_auto_axes(stages, operands, like) if keys else (), strict=True))
        for i in grads:
            parts = [done[i, n] for n in range(2)] if i in ctx.stacked else []
            new = jax.tree.map(lambda *xs: jnp.stack(xs), *parts) if parts else done[i, ...]
            results[i] = results[i][0] | {k: new[k] for k in names}, {"result": new["result"]}
        return results


def _matrices(leaves: Any, ctx: Context) -> list[int]:
    return [i for i in leaves if ctx.plan.labels["weight_dimension_numbers"][i]]
