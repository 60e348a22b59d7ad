"""The state that an import fills in: it starts as `tx.init(params)`, and keeps that form."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.convert import placed_like
from gradtx.core.fields import hyper_fields
from gradtx.core.hyper import Schedule, is_setting
from gradtx.core.layout import Layout, Path
from gradtx.core.link import Link, Node
from gradtx.core.reach import reach, unread
from gradtx.core.scope import Leaves, Scope
from gradtx.core.state import State, pack, unpack
from gradtx.core.storage import is_record, plain
from gradtx.core.transformation import GradientTransformation
from gradtx.tree import PyTree


@dataclasses.dataclass(eq=False)
class Site:
    """One link of the optimizer, with the leaves that reach it and its entry in the state."""

    link: Any
    scope: Scope
    own: Any
    parts: list["Site"]

    def walk(self) -> Iterator["Site"]:
        """This site and all sites inside it."""
        yield self
        for part in self.parts:
            yield from part.walk()

    @property
    def schedules(self) -> list[Schedule]:
        """The schedules among the link's own hyperparameters."""
        settings = jax.tree.leaves(hyper_fields(self.link), is_setting)
        return [setting for setting in settings if isinstance(setting, Schedule)]

    def slot(self, name: str) -> Leaves:
        """The arrays of a params-shaped tree, by the leaves' positions."""
        view = self.scope.stored(self.own[name])
        return {i: view[i] for i in range(len(self.scope.layout.leaves)) if view[i] is not None}

    def put(self, name: str, value: Any) -> None:
        """Replaces an array that holds for the whole tree."""
        self.own[name] = self.fitted(value, self.own[name], name)

    def put_leaves(self, name: str, values: Mapping[int, Any]) -> None:
        """Replaces some arrays of a params-shaped tree."""
        view, describe = self.scope.stored(self.own[name]), self.scope.layout.describe
        self.own[name] = view.replace(
            {i: self.fitted(x, view[i], f"{name} of {describe(i)}") for i, x in values.items()}
        )

    def fitted(self, value: Any, fresh: Array, what: str) -> Array:
        """An imported value, checked and stored as the array that it replaces."""
        is_key = jnp.issubdtype(fresh.dtype, jax.dtypes.prng_key)
        shape = jax.random.key_data(fresh).shape if is_key else fresh.shape
        if np.shape(value) != shape:
            raise self.scope.error(
                f"{self.link.name} keeps {what} in shape {shape}, "
                f"but the given state has shape {np.shape(value)} for it."
            )
        if jnp.iscomplexobj(value) and not jnp.iscomplexobj(fresh):
            if value.imag.any():
                raise self.scope.error(
                    f"{self.link.name} keeps {what} as real numbers, but the given ones are not."
                )
            value = value.real
        return placed_like(value, fresh)

    def node(self) -> Node:
        return Node(self.own, tuple(part.node() for part in self.parts))


class Target:
    """A new state of `tx`, opened up link by link."""

    def __init__(self, tx: GradientTransformation, params: PyTree, caller: str) -> None:
        if not isinstance(tx, GradientTransformation):
            raise TypeError(f"{caller}: tx must be gradtx's optimizer, got a {type(tx).__name__}.")
        self.slow_params = None
        if tx._is_paired(params):
            params, self.slow_params = params.fast, params.slow
        self._stored = tx.init(params)
        self._fresh = plain(self._stored)
        self.scope = Scope.of_params(caller, Layout(jax.tree.map(_as_array, params)))
        trained = self.scope.only(self.scope.members - unread(reach(tx, self.scope)))
        self.root = _open(tx, unpack(tx, self._fresh.links), trained)

    def state(self, count: int) -> State:
        links = pack(self.root.link, self.root.node())
        links = jax.tree.map(
            lambda like, x: placed_like(x, like) if is_record(like) else x,
            self._stored.links,
            links,
            is_leaf=is_record,
        )
        return self._stored._replace(count=placed_like(count, self._fresh.count), links=links)


def named_parts(site: Site, groups: Path) -> Iterator[tuple[Site, Path]]:
    """Each part, with the names of the `partition` groups and named links that it is in."""
    for part, name in zip(site.parts, site.link.part_names(), strict=True):
        yield part, groups if name is None else (*groups, name)


def _as_array(leaf: Any) -> Any:
    is_number = isinstance(leaf, np.ndarray | np.generic | float | complex)
    return jnp.asarray(leaf) if is_number else leaf


def _open(link: Link, node: Node, scope: Scope) -> Site:
    return Site(link, scope, node.own, list(map(_open, link.parts, node.parts, link.scopes(scope))))
