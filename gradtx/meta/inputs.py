"""Checks on what users hand to `meta`, and on what their loss functions return."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.transformation import GradientTransformation, as_transformation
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


def count_steps(
    name: str, batches: PyTree, steps: Any, keywords: tuple[str, str] = ("batches", "steps")
) -> int:
    """The length that `steps` and all arrays in `batches` agree on."""
    data, count = keywords
    lengths = {} if steps is None else {count: as_integer(steps, f"{name}: {count}")}
    for path, leaf in jax.tree.leaves_with_path(batches):
        where = data + jax.tree_util.keystr(path)
        if not getattr(leaf, "shape", ()):
            raise ValueError(
                f"{name}: {where} must be an array with the steps on axis 0, got {leaf!r}. "
                "Stack the steps' data, and close over whatever all steps share."
            )
        lengths[where] = leaf.shape[0]
    if not lengths:
        raise ValueError(f"{name}: pass {data}, or {count}=... if there is no data.")
    (first, length), *others = lengths.items()
    for other, other_length in others:
        if other_length != length:
            raise ValueError(
                f"{name}: {first} gives {length} steps, but {other} has {other_length} on axis 0."
            )
    return length


def first_batch(data: list[Array]) -> list[Array]:
    return [x[0] if len(x) else jnp.zeros_like(x, shape=x.shape[1:]) for x in data]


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


def strongly_typed(leaf: Any) -> Array:
    """An array whose type a loop can keep, which a Python scalar's weak type is not."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if jax.typeof(array).weak_type else array
