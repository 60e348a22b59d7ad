"""Checks on what users hand to `meta`, and on what their loss functions return."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.transformation import GradientTransformation, as_transformation
from gradtx.core.trees.layout import Layout, Leaves
from gradtx.pytrees import PyTree


def as_integer(value: Any, what: str, at_least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(
            f"{what} fixes the shape of the program, so it must be a Python int, got {value!r}."
        ) from None
    if number < at_least:
        raise ValueError(f"{what} must be at least {at_least}, got {number}.")
    return number


def check_options(name: str, options: Iterable[str], known: Sequence[str]) -> None:
    for option in options:
        if option not in known:
            raise TypeError(f"{name}: there is no option {option!r}. Choose from {list(known)}.")


def count_steps(name: str, batches: PyTree, steps: Any) -> int:
    """The length that `steps` and all arrays in `batches` agree on."""
    lengths = {} if steps is None else {"steps": as_integer(steps, f"{name}: steps")}
    for path, leaf in jax.tree.leaves_with_path(batches):
        where = "batches" + jax.tree_util.keystr(path)
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{name}: {where} must be an array with the steps on axis 0, got {leaf!r}. "
                "Stack the batches, and let loss_fn close over whatever all steps share."
            )
        lengths[where] = leaf.shape[0]
    if not lengths:
        raise ValueError(f"{name}: pass batches, or steps=... if there is no data.")
    (first, length), *others = lengths.items()
    for other, other_length in others:
        if other_length != length:
            raise ValueError(
                f"{name}: {first} gives {length} steps, but {other} has {other_length} on axis 0."
            )
    return length


def as_optimizer(tx: Any, what: str) -> GradientTransformation:
    try:
        return as_transformation(tx)
    except ValueError as error:
        raise TypeError(f"{what} {error}") from None


def as_loss(value: Any, what: str, advice: str = "") -> Array:
    """`value`, if it is a real scalar."""
    if not isinstance(value, jax.Array | np.ndarray | np.generic | float):
        raise TypeError(f"{what} must return a scalar loss, got a {type(value).__name__}.{advice}")
    loss = jnp.asarray(value)
    if loss.shape or not jnp.issubdtype(loss.dtype, jnp.floating):
        raise TypeError(
            f"{what} must return a real scalar, got {loss.dtype} of shape {loss.shape}."
        )
    return strongly_typed(loss)


def is_trainable(leaf: Any) -> bool:
    is_number = isinstance(leaf, jax.Array | np.ndarray | np.generic | float | complex)
    return is_number and jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def trainable_leaves(params: PyTree) -> Leaves:
    """The floats of the params as arrays, by position, less a module's settings and statistics."""

    def without_settings(node: Any) -> Any:
        if not _is_module(node):
            return node
        return jax.tree.map(drop_setting, node, is_leaf=lambda x: _is_from(x, "flax", "Variable"))

    def drop_setting(x: Any) -> Any:
        is_statistic = _is_from(x, "flax", "Variable") and not _is_from(x, "flax", "Param")
        return jax.tree.map(lambda _: False, x) if is_statistic or type(x) is float else x

    leaves = Layout(jax.tree.map(without_settings, params, is_leaf=_is_module)).leaves
    return {i: strongly_typed(x) for i, x in enumerate(leaves) if is_trainable(x)}


def _is_module(node: Any) -> bool:
    return _is_from(node, "equinox", "Module") or _is_from(node, "flax", "Module")


def _is_from(node: Any, package: str, name: str) -> bool:
    """`isinstance`, for a class of a package that need not be installed."""
    bases = type(node).__mro__
    return any(cls.__name__ == name and cls.__module__.startswith(package + ".") for cls in bases)


def strongly_typed(leaf: Any) -> Array:
    """An array whose type a loop can keep, which a Python scalar's weak type is not."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array
