"""The public type of every transformation, and the adapter for those of other libraries."""

import inspect
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from gradtx.core import driver
from gradtx.core.constants import hide_constants
from gradtx.core.functions import call_functions, has_functions
from gradtx.core.layout import Layout, Path
from gradtx.core.leaves import fill_like, is_float
from gradtx.core.link import Link, Node, Role
from gradtx.core.module import data, static
from gradtx.core.paired import is_pair, paired_update
from gradtx.core.scope import Leaves, Scope
from gradtx.core.state import State, as_state, unpack
from gradtx.numerics import sharded_like
from gradtx.tree import PyTree


class GradientTransformation(Link):
    """An `(init, update)` pair of pure functions, and a pytree of its own hyperparameters.

    `GradientTransformation(init, update)` makes one from two functions that follow optax's
    protocol. A `Rule` is shorter, and runs in place.

    >>> init, update = gradtx.sgd(0.5)
    >>> update({"w": 1.0}, init({"w": 0.0}))[0]
    {'w': Array(-0.5, dtype=float32)}
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return object.__new__(Foreign if cls is GradientTransformation else cls)

    def init(self, params: PyTree) -> State:
        """The state before the first update."""
        tx, params = self._prepared, params.fast if self._is_paired(params) else params
        if self._has_functions:
            tx = call_functions(tx, None, jnp.zeros((), jnp.int32))
        return driver.init(tx, hide_constants(params))

    def update(
        self, updates: PyTree, state: State, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, State]:
        """Turns gradients into updates, and returns them with the next state."""
        state = as_state(state, self.name)
        if self._is_paired(params):
            return paired_update(self.update, updates, state, params, extra)
        is_traced = isinstance(state.count, jax.core.Tracer)
        tx = self._prepared_fixed if params is None or is_traced else self._prepared
        step: Callable[..., Any] = driver.inlined_update if is_traced else driver.update
        if any(map(callable, extra.values())):
            # Such a function, as a line search's loss, may read a changing batch.
            step = driver.plain_update
        elif self._has_functions:
            tx = call_functions(tx, unpack(tx, state.links), jnp.asarray(state.count))
        updates, params, extra = hide_constants((updates, params, extra))
        return step(tx, updates, state, params, extra)

    def __iter__(self) -> Iterator[Callable[..., Any]]:
        return iter((self.init, self.update))

    def _is_paired(self, params: PyTree) -> bool:
        return is_pair(params) and any(link.name == "lookahead" for link in self.walk())

    @cached_property
    def _has_functions(self) -> bool:
        return has_functions(self)

    @cached_property
    def _prepared(self) -> Link:
        return self.prepared(fixed=False)

    @cached_property
    def _prepared_fixed(self) -> Link:
        return self.prepared(fixed=True)


class Wrapper(GradientTransformation):
    """Hands everything to `inner`. A subclass changes the scope that `inner` sees."""

    inner: GradientTransformation = data(convert=lambda tx: as_transformation(tx))

    takes_rows = True

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        return Node(None, (self.inner.advance(grads, node.parts[0], *self.scopes(scope)),))

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return self.inner.emit(grads, node.parts[0], *self.scopes(scope))


class Foreign(GradientTransformation):
    """Two functions that follow optax's protocol. They see 16-bit leaves as float32."""

    init_fn: Callable[..., Any] = static()
    update_fn: Callable[..., Any] = static()

    role: ClassVar[Role] = Role.UNKNOWN

    def __init__(self, init: Callable[..., Any], update: Callable[..., Any]) -> None:
        vars(self).update(init_fn=init, update_fn=update)

    @property
    def name(self) -> str:
        # optax's functions are closures, named after the factory that made them.
        parts = getattr(self.init_fn, "__qualname__", "custom").split(".<locals>.")
        return parts[max(len(parts) - 2, 0)]

    @property
    def stateful(self) -> bool:
        return True

    @property
    def tree_wide(self) -> bool:
        return True

    def takes(self, keyword: str) -> bool:
        accepted = inspect.signature(self.update_fn).parameters
        return keyword in accepted or any(p.kind is p.VAR_KEYWORD for p in accepted.values())

    def start(self, scope: Scope) -> Any:
        if _is_empty(state := self.init_fn(scope.own_params())):
            return None
        params = {scope.layout.paths[i]: p for i, p in scope.require_params(self.name).items()}
        layout = Layout(state)

        def beside_its_param(path: Path, x: Any) -> Any:
            owners = (params.get(path[n:]) for n in range(len(path) + 1))
            owner: Any = next((p for p in owners if p is not None), None)
            fits = owner is not None and is_float(x) and x.shape == owner.shape != ()
            return fill_like(owner, sharded_like(x, owner), x.dtype) if fits else x

        return layout.treedef.unflatten(map(beside_its_param, layout.paths, layout.leaves))

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        state = self.init_fn(scope.tree(grads)) if node.own is None else node.own
        if node.own is None and not _is_empty(state):
            raise scope.error(
                f"the state has no entry {self.name!r}, so another optimizer made it."
            )
        state = self._with_classes(state, grads, scope)
        extra = {name: value for name, value in scope.extra.items() if self.takes(name)}

        def update(grads: PyTree, params: PyTree) -> Any:
            return self.update_fn(grads, state, params, **extra)

        with scope.blaming_absent(self.name, grads):
            updates, state = scope.on_trees(self.name, update, grads)
        result = scope.leaves(updates, grads, f"the update from {self.name}")
        return Node(None if node.own is None else state, note=result)

    def emit(self, grads: Leaves, node: Node, scope: Scope) -> Leaves:
        return node.note

    def _with_classes(self, state: PyTree, grads: Leaves, scope: Scope) -> PyTree:
        """A state that was restored without a target has dicts and lists in their place."""
        if not isinstance(state, dict | list):
            return state
        fresh = Layout(jax.eval_shape(self.init_fn, scope.tree(grads)))
        if type(fresh.tree) is type(state):
            return state
        view = fresh.view(state, f"{scope.name}: the state of {self.name}")
        return fresh.build({i: view[i] for i in range(len(fresh.leaves))})


def _is_empty(state: PyTree) -> bool:
    treedef: Any = jax.tree.structure(state)
    return (treedef.num_nodes, treedef.num_leaves) == (1, 0)


def as_transformation(tx: Any) -> GradientTransformation:
    """Takes any `(init, update)` pair, or any object with those two methods."""
    if isinstance(tx, GradientTransformation):
        return tx
    has_methods = hasattr(tx, "init") and hasattr(tx, "update") and not isinstance(tx, type)
    pair = (tx.init, tx.update) if has_methods else tx
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(callable, pair))):
        advice = " Did you forget to call it?" if callable(tx) else ""
        raise ValueError(f"must be a transformation or an (init, update) pair, got {tx!r}.{advice}")
    owner: Any = getattr(pair[1], "__self__", None)
    is_ours = isinstance(owner, GradientTransformation) and tuple(pair) == tuple(owner)
    return owner if is_ours else Foreign(*pair)
