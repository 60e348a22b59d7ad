"""The protocol between the driver and the parts of a transformation.

A step has two phases. `advance` computes the new state from the gradients, and `emit` computes the
updates from the gradients and the *new* state. Since no update reads an old buffer, XLA can
overwrite the state where it lies; and a link that may skip a step puts only `advance` under a
`lax.cond`, whose results would otherwise each need a buffer.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import jax
from jax import Array

from gradtx.core.fields import hyper_fields
from gradtx.core.hyper import Hyper, as_decay, map_settings, value_at
from gradtx.core.leaves import is_float
from gradtx.core.module import Module
from gradtx.core.scope import Leaves, Scope


class Node(NamedTuple):
    """One link's state during a call, with those of its parts."""

    own: Any
    parts: tuple["Node", ...] = ()
    note: Any = None
    """What `advance` hands to `emit` besides the state. It is never stored."""


class Role(enum.Enum):
    """What a link does to the leaves that it touches, where others need to know."""

    RATE = enum.auto()  # turns them into a step
    SCALE = enum.auto()  # multiplies them by a number that may be a rate
    ZERO = enum.auto()
    FREEZE = enum.auto()
    BYPASS = enum.auto()  # lets them pass by its inner transformation
    UNKNOWN = enum.auto()


class Link(Module):
    """A transformation, as the driver and the combinators see it."""

    role: ClassVar[Role | None] = None
    extra_args: ClassVar[tuple[str, ...]] = ()
    """The keyword arguments of `update` that the link needs."""
    per_example: ClassVar[bool] = False
    """Whether its gradients have a first axis of examples, which its output lacks."""
    follows_rate: ClassVar[bool] = False
    """Whether it takes its input for the step that the params are about to make."""
    exact_params: ClassVar[bool] = False
    """Whether it subtracts params from each other, and so must see 16-bit ones unrounded."""

    # Structure

    @property
    def stateful(self) -> bool:
        """Whether the link itself has an entry in the state."""
        return False

    @property
    def tree_wide(self) -> bool:
        """Whether one leaf's gradient can affect another's update."""
        return False

    @property
    def busy(self) -> bool:
        """Whether the link itself has anything to do in `advance`."""
        return self.stateful or self.tree_wide

    @property
    def parts(self) -> list["Link"]:
        """The links directly inside this one."""
        return [part for part in self._split()[0] if isinstance(part, Link)]

    def with_parts(self, parts: Sequence["Link"]) -> Self:
        leaves, treedef = self._split()
        new = iter(parts)
        return treedef.unflatten(next(new) if isinstance(x, Link) else x for x in leaves)

    def _split(self) -> tuple[list[Any], Any]:
        return jax.tree.flatten(self, lambda x: isinstance(x, Link) and x is not self)

    def part_names(self) -> Sequence[str | None]:
        """The key under which each part's state is nested, if it is."""
        return [None] * len(self.parts)

    def walk(self) -> Iterator["Link"]:
        """This link and all links inside it."""
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def inert(self) -> bool:
        """Whether `advance` has nothing to do, here or inside."""
        return not any(link.busy for link in self.walk())

    @property
    def flips_sign(self) -> bool | None:
        """Whether the output points against the input, as a step does. `None` if it is unknown."""
        inside = {part.flips_sign for part in self.parts} or {self.role is Role.RATE}
        return None if len(inside) > 1 or self.role in (Role.SCALE, Role.UNKNOWN) else inside.pop()

    @property
    def takes_rows(self) -> bool:
        """Whether the link itself can work on just the rows that a sparse gradient names."""
        return False

    def takes(self, keyword: str) -> bool:
        """Whether the link reads this keyword argument of `update`."""
        return keyword in self.extra_args

    # Routing

    def touches(self, scope: Scope) -> frozenset[int]:
        """The leaves to which `role` applies."""
        return scope.members

    def routes(self, scope: Scope) -> list[Scope]:
        """The leaves that the link sends to each part."""
        return [scope] * len(self.parts)

    def scopes(self, scope: Scope) -> list[Scope]:
        """The leaves that each part has to work on: `routes`, less frozen ones."""
        return self.routes(scope)

    # Storage

    @property
    def state_axes(self) -> tuple[str, ...]:
        """Mesh axes to split the state along, here and inside."""
        return ()

    @property
    def has_odd_slots(self) -> bool:
        """Whether the link may store arrays for a leaf that do not have its shape."""
        return False

    def map_bulk(self, function: Callable[[Array], Any], own: Any, scope: Scope) -> Any:
        """The link's entry, with `function` applied to the arrays that are worth splitting."""
        shapes = {getattr(leaf, "shape", ()) for leaf in scope.layout.leaves} - {()}

        def is_bulk(x: Array) -> bool:
            return is_float(x) and (self.has_odd_slots or x.shape in shapes)

        return jax.tree.map(lambda x: function(x) if is_bulk(x) else x, own)

    # Hyperparameters

    def prepared(self, fixed: bool) -> "Link":
        """The link as it enters `jit`, where Python floats become float32.

        With `fixed`, Python numbers are constants, and a link that they turn off may drop out.
        """

        def on_host(x: Any) -> Any:
            # The result is kept, so it must hold nothing that was computed inside a trace.
            return x if isinstance(x, jax.Array) else as_decay(x)

        decays = {k: map_settings(on_host, v) for k, v in hyper_fields(self, "decay").items()}
        return self.with_parts([part.prepared(fixed) for part in self.parts])._with(**decays)

    def current(self, field: str, own: Any, count: Array) -> Hyper:
        """The value of a hyperparameter that the next update starts from."""
        return value_at(getattr(self, field), count)

    def own_count(self, own: Any, count: Array) -> Array:
        """The count that schedules read here and inside, when it is `count` outside."""
        return count

    # The step

    def start(self, scope: Scope) -> Any:
        """The link's own entry in a new state."""
        return None

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        """The state after this step."""
        return node

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        """The updates, given the node that `advance` returned."""
        raise NotImplementedError


def first_node(link: Link, scope: Scope) -> Node:
    """The state of a link and its parts before any step."""
    return Node(link.start(scope), tuple(map(first_node, link.parts, link.scopes(scope))))
