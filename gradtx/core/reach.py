"""Which links reach which leaves, and what follows for freezing, masks and 16-bit params."""

from collections.abc import Iterator, Sequence

from gradtx.core.link import Link, Node, Role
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


def find_steps(tx: Link, node: Node, links: Reach, scope: Scope) -> frozenset[int]:
    """The leaves whose updates are steps, ready to be added to the params.

    Refuses an optimizer that steps on some leaves and lets others pass with their bare gradients.
    """
    with_state = {id(link) for link, own in _entries(tx, node) if own is not None}
    for position, (link, leaves) in enumerate(links):
        if link.follows_rate and leaves & touched_by(links[position:], Role.RATE):
            raise scope.error(f"{link.name} reads the steps, so it must follow the learning rate.")
        if link.role is Role.BYPASS and leaves:
            # In this order a link comes right after all those inside it.
            first = position + 1 - len(list(link.walk()))
            raw = _left_raw(
                leaves, links[:first], links[first:position], links[position:], with_state
            )
            if raw:
                raise scope.error(
                    f"{scope.layout.describe(min(raw))} is outside the mask, so its raw gradient "
                    "would become its update and climb the loss. To hold it still, use "
                    "chain(freeze(mask), tx); to give it another optimizer, use partition."
                )
    return _stepped(links, with_state)


def _entries(link: Link, node: Node) -> Iterator[tuple[Link, object]]:
    yield link, node.own
    for pair in zip(link.parts, node.parts, strict=True):
        yield from _entries(*pair)


def _stepped(links: Reach, with_state: set[int]) -> frozenset[int]:
    """A bare `scale` may as well undo loss scaling, so it counts only after a link with state.

    Another library's link counts if it has state, since it may be a whole optimizer.
    """
    steps: frozenset[int] = frozenset()
    after_state = False
    for link, leaves in links:
        has_state = id(link) in with_state
        may_be_rate = link.role in (Role.SCALE, Role.UNKNOWN)
        if link.role is Role.RATE or (may_be_rate and (has_state or after_state)):
            steps |= leaves
        after_state |= has_state
    return steps - touched_by(links, Role.FREEZE)


def _left_raw(
    outside: frozenset[int], before: Reach, inner: Reach, after: Reach, with_state: set[int]
) -> frozenset[int]:
    """Those leaves outside a masked optimizer that no other link turns into a step or into zero."""
    inside = _stepped(inner, with_state)
    if not inside:
        return frozenset()
    others = [*before, *after]
    # A link that acts on both sides of the mask cannot be the rate of one side only...
    possible_rates = [(link, leaves) for link, leaves in others if not leaves & inside]
    if touched_by(inner, Role.UNKNOWN) and not touched_by(inner, Role.RATE):
        # ...but what another library's link puts out may still be waiting for its rate.
        possible_rates += after
    handled = touched_by(others, Role.RATE, Role.ZERO, Role.FREEZE)
    return outside - handled - touched_by(possible_rates, Role.SCALE, Role.UNKNOWN)
