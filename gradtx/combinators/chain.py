"""Transformations in sequence."""

from collections.abc import Iterable, Sequence
from typing import Any

from gradtx.core.link import Node, Role
from gradtx.core.module import data, static
from gradtx.core.reach import reach, touched_by, unread
from gradtx.core.scope import Leaves, Scope
from gradtx.core.transformation import GradientTransformation, as_transformation


def as_transformations(links: Iterable[Any]) -> tuple[GradientTransformation, ...]:
    return tuple(map(as_transformation, links))


class Chain(GradientTransformation):
    """Each link's output is the next one's gradient."""

    links: tuple[GradientTransformation, ...] = data(convert=as_transformations)
    title: str = static("chain")
    names: tuple[str, ...] | None = static(None)
    aliases: tuple[tuple[str, str], ...] = static(())
    """Pairs of a `link.field` and the name that this optimizer has for it."""

    takes_rows = True

    @property
    def name(self) -> str:
        return self.title

    @property
    def flips_sign(self) -> bool | None:
        flips = [link.flips_sign for link in self.links]
        return None if None in flips else flips.count(True) % 2 == 1

    def part_names(self) -> Sequence[str | None]:
        return self.names or super().part_names()

    def scopes(self, scope: Scope) -> list[Scope]:
        if not any(link.role is Role.FREEZE for link in self.walk()):
            return self.routes(scope)
        reaches = [reach(link, scope) for link in self.links]
        scopes, frozen = [], frozenset[int]()
        for position, own in enumerate(reaches):
            ahead = [entry for later in reaches[position:] for entry in later]
            scopes.append(scope.only(scope.members - frozen - unread(ahead)))
            frozen |= touched_by(own, Role.FREEZE)
        return scopes

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        nodes = list(node.parts)
        busy = [position for position, link in enumerate(self.links) if not link.inert]
        for position, (link, inner) in enumerate(zip(self.links, self.scopes(scope), strict=True)):
            grads = inner.select(grads)
            nodes[position] = link.advance(grads, nodes[position], inner)
            if not busy or position == busy[-1]:
                break
            grads = link.emit(grads, nodes[position], inner)
        return node._replace(parts=tuple(nodes))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        for link, part, inner in zip(self.links, node.parts, self.scopes(scope), strict=True):
            grads = link.emit(inner.select(grads), part, inner)
        return grads

    def __repr__(self) -> str:
        shown = zip(self.names, self.links, strict=True) if self.names else self.links
        return f"{self.name}({', '.join(map(repr, shown))})"


def chain(*args: Any) -> GradientTransformation:
    """Applies transformations one after another. Any `(init, update)` pair may be among them.

    The state is keyed by the links' names, and a link without state has no entry. So adding
    clipping to a recipe leaves its checkpoints valid.

    >>> tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(1e-3))
    >>> list(tx.init({"w": jnp.ones(3)}).links)
    ['scale_by_adam']
    """
    return Chain(args)


def named_chain(*args: tuple[str, Any]) -> GradientTransformation:
    """A `chain` of `(name, transformation)` pairs. `state[name]` holds that link's state."""
    if not all(isinstance(a, tuple | list) and len(a) == 2 and isinstance(a[0], str) for a in args):
        raise ValueError("named_chain: each argument must be a (name, transformation) pair.")
    names = tuple(name for name, _ in args)
    if len(set(names)) != len(names):
        raise ValueError(f"named_chain: the names must differ, got {list(names)}.")
    return Chain(tuple(link for _, link in args), "named_chain", names)
