"""Reading and replacing hyperparameters by name."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from gradtx.combinators.chain import Chain
from gradtx.core.fields import hyper_fields
from gradtx.core.hyper import Hyper
from gradtx.core.layout import Path
from gradtx.core.link import Link
from gradtx.core.module import FieldError
from gradtx.core.state import State, as_state, unpack

T = TypeVar("T", bound=Link)


class _Place(NamedTuple):
    """Where a hyperparameter is."""

    owners: Path
    """The names of the groups, optimizers and link around it."""
    name: str
    """What its optimizer calls it."""
    field: str
    """What its link calls it."""
    route: tuple[int, ...]
    """The position of the part to enter at each level."""

    def __str__(self) -> str:
        return "/".join((*self.owners, self.name))


def hyperparameters(tx: Link, state: State | None = None) -> dict[str, Hyper]:
    """All hyperparameters of `tx`, each under a name that `get_hyperparameter` takes.

    >>> gradtx.hyperparameters(gradtx.sgd(0.1, momentum=0.9))
    {'momentum': 0.9, 'learning_rate': 0.1}
    """
    _check_optimizer(tx, "hyperparameters")
    places, state = _places(tx), _checked_state(state, "hyperparameters")
    return {_short_name(place, places): _read(tx, place, state) for place in places}


def get_hyperparameter(tx: Link, name: str, state: State | None = None) -> Hyper:
    """The value of a hyperparameter.

    With a state, a schedule gives its value at the next update, and an adapted rate its present
    value. Without one, the result is what `tx` holds, which is also how to read a meta-gradient.
    If several links have the name, put a group's, optimizer's or link's name before it, as in
    `"head/learning_rate"`.

    >>> tx = gradtx.adam(gradtx.linear_schedule(1.0, 0.0, 4))
    >>> _, state = tx.update(1.0, tx.init(0.0))
    >>> float(gradtx.get_hyperparameter(tx, "learning_rate", state))
    0.75
    """
    place = _find(tx, name, "get_hyperparameter")
    return _read(tx, place, _checked_state(state, "get_hyperparameter"))


def set_hyperparameter(tx: T, name: str, value: Hyper) -> T:
    """`tx` with one hyperparameter replaced. Every state of `tx` is a valid state of the result.

    >>> tx = gradtx.set_hyperparameter(gradtx.adam(0.1), "learning_rate", 0.01)
    >>> tx == gradtx.adam(0.01)
    True
    """
    place = _find(tx, name, "set_hyperparameter")

    def replaced(link: Any, route: tuple[int, ...]) -> Any:
        if not route:
            return dataclasses.replace(link, **{place.field: value})
        parts = link.parts
        parts[route[0]] = replaced(parts[route[0]], route[1:])
        return link.with_parts(parts)

    try:
        return replaced(tx, place.route)
    except FieldError as error:
        raise FieldError(tx.name, name, error.problem) from None


def _check_optimizer(tx: Any, caller: str) -> None:
    if not isinstance(tx, Link):
        advice = (
            "Pass its .tx."
            if isinstance(getattr(tx, "tx", None), Link)
            else "Hyperparameters are not in the state, and other libraries' optimizers hide them."
        )
        raise TypeError(
            f"{caller}: tx must be gradtx's optimizer, got a {type(tx).__name__}. {advice}"
        )


def _checked_state(state: Any, caller: str) -> State | None:
    try:
        return None if state is None else as_state(state, caller)
    except TypeError:
        if hasattr(state, "opt_state"):
            advice = "Pass its .opt_state."
        elif isinstance(state, Mapping) and "opt_state" in state:
            advice = "Pass its ['opt_state']."
        else:
            advice = "Pass what tx.init or tx.update returned, or convert optax's with from_optax."
        raise TypeError(
            f"{caller}: state must be the state of tx, got a {type(state).__name__}. {advice}"
        ) from None


def _places(tx: Link) -> list[_Place]:
    def visit(link: Link, at: Path, route: tuple[int, ...], aliases: Any) -> Iterator[_Place]:
        if isinstance(link, Chain):
            aliases = aliases | dict(link.aliases)
        if link.name not in ("chain", "named_chain"):
            at = (*at, link.name)
        for field in hyper_fields(link):
            yield _Place(at, aliases.get(f"{link.name}.{field}", field), field, route)
        for n, (part, name) in enumerate(zip(link.parts, link.part_names(), strict=True)):
            yield from visit(part, at if name is None else (*at, name), (*route, n), aliases)

    places: list[_Place] = []
    for place in visit(tx, (), (), {}):
        # Links of one kind in one chain are numbered, as they are in the state.
        *outer, link = place.owners
        rank = 1
        while any(str(other) == str(place) for other in places):
            rank += 1
            place = place._replace(owners=(*outer, f"{link}_{rank}"))
        places.append(place)
    return places


def _matching(name: str, places: list[_Place]) -> list[_Place]:
    *owners, last = name.split("/")

    def is_inside(place: _Place) -> bool:
        remaining = iter(place.owners)
        return all(owner in remaining for owner in owners)

    inside = list(filter(is_inside, places))
    return (
        [place for place in places if str(place) == name]
        or [place for place in inside if place.name == last]
        or [place for place in inside if place.field == last]
    )


def _short_name(place: _Place, places: list[_Place]) -> str:
    names = [place.name, *(f"{owner}/{place.name}" for owner in place.owners)]
    return next((name for name in names if _matching(name, places) == [place]), str(place))


def _find(tx: Link, name: str, caller: str) -> _Place:
    _check_optimizer(tx, caller)
    if not isinstance(name, str):
        raise TypeError(
            f"{caller}: the second argument must be a name such as 'learning_rate', got a "
            f"{type(name).__name__}."
        )
    places = _places(tx)
    found = _matching(name, places)
    if len(found) != 1:
        problem = "names several hyperparameters" if found else "is no hyperparameter here"
        choices = [_short_name(place, places) for place in found or places]
        raise ValueError(f"{tx.name}: {name!r} {problem}. Choose from {choices}.")
    return found[0]


def _read(tx: Link, place: _Place, state: State | None) -> Hyper:
    links = [tx]
    for n in place.route:
        links.append(links[-1].parts[n])
    if state is None:
        return getattr(links[-1], place.field)
    node, count = unpack(tx, state.links), state.count
    for link, n in zip(links, place.route, strict=False):
        node, count = node.parts[n], link.own_count(node.own, count)
    return links[-1].current(place.field, node.own, links[-1].own_count(node.own, count))
