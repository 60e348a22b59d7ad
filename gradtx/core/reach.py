"""Which links reach which leaves, and what follows for freezing, masks and 16-bit params."""

from collections.abc import Iterator, Sequence

from gradtx.core.link import Link, Role
from gradtx.core.scope import Scope

Reach = Sequence[tuple[Link, frozenset[int]]]


def reach(link: Link, scope: Scope) -> Reach:
    """Every link inside `link` with the leaves that it touches, in the order of their effects."""

    def visit(link: Link, scope: Scope) -> Iterator[tuple[Link, frozenset[int]]]:
        for part, route in zip(link.parts, link.routes(scope), strict=True):
            yield from visit(part, route)
        yield link, link.touches(scope)

    return list(visit(link, scope))


def touched_by(links: Reach, *roles: Role) -> frozenset[int]:
    """The leaves that a link with one of these roles touches."""
    return frozenset().union(*(leaves for link, leaves in links if link.role in roles))


def unread(links: Reach) -> frozenset[int]:
    """The frozen leaves whose gradients affect nothing, such as a norm taken before the freeze."""
    frozen: frozenset[int] = frozenset()
    read: frozenset[int] = frozenset()
    for link, leaves in links:
        if link.role is Role.FREEZE:
            frozen |= leaves - read
        elif link.tree_wide:
            read |= leaves
    return frozen


def stepped(links: Reach) -> frozenset[int]:
    """The leaves whose updates are steps, ready to be added to the params.

    A bare `scale` may as well undo loss scaling, so it counts only after a link with state.
    """
    steps: frozenset[int] = frozenset()
    directions: frozenset[int] = frozenset()
    for link, leaves in links:
        if link.role is Role.RATE:
            steps |= leaves
        elif link.role is Role.SCALE:
            steps |= leaves & directions
        elif link.stateful:
            directions |= leaves
    return steps - touched_by(links, Role.FREEZE)


def check_no_raw_gradients(links: Reach, scope: Scope) -> None:
    """Refuses an optimizer that steps on some leaves and adds bare gradients to others."""
    handled = touched_by(links, Role.RATE, Role.SCALE, Role.ZERO, Role.FREEZE, Role.UNKNOWN)
    raw = touched_by(links, Role.BYPASS) - handled
    if raw and stepped(links):
        raise scope.error(
            f"{scope.layout.describe(min(raw))} is outside the mask, so its raw gradient would "
            "become its update and climb the loss. To hold it still, use "
            "chain(freeze(mask), tx); to give it another optimizer, use partition."
        )
