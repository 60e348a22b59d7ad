"""Derivatives by some leaves of a tree. A *part* is a tree with `None` in the place of the rest."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from gradtx.pytrees import PyTree


def _is_none(node: object) -> bool:
    return node is None


def only(tree: PyTree, like: PyTree) -> PyTree:
    """The part of `tree` that the part `like` has too."""
    return jax.tree.map(lambda a, b: None if a is None else b, like, tree, is_leaf=_is_none)


def fill(part: PyTree, tree: PyTree) -> PyTree:
    """`part`, with its gaps taken from `tree`."""
    return jax.tree.map(lambda a, b: b if a is None else a, part, tree, is_leaf=_is_none)


def floats(tree: PyTree) -> PyTree:
    """The part that can have a derivative."""
    return jax.tree.map(lambda x: x if jnp.issubdtype(x.dtype, jnp.inexact) else None, tree)


def add(left: PyTree, right: PyTree) -> PyTree:
    """`left` plus a part of such a tree."""
    return jax.tree.map(lambda b, a: a if b is None else a + b, right, left, is_leaf=_is_none)


def jvp(function: Callable[[PyTree], PyTree], point: PyTree, tangents: PyTree) -> PyTree:
    """The tangents of the result's floats, from those of a part of the argument."""
    moving = only(point, tangents)
    return jax.jvp(lambda part: floats(function(fill(part, point))), (moving,), (tangents,))[1]


def perturbed(function: Callable[[PyTree], PyTree], point: PyTree, wanted: PyTree) -> PyTree:
    """A part of the result, of `True`s: the floats whose tangents the part `wanted` reaches."""
    found = []

    def note(primals: PyTree, tangents: PyTree) -> PyTree:
        found.append(jax.tree.map(lambda t: None if type(t) is SymbolicZero else True, tangents[0]))
        return (), ()

    watch = jax.custom_jvp(lambda result: ())
    watch.defjvp(note, symbolic_zeros=True)
    jax.eval_shape(lambda p: jvp(lambda p: watch(floats(function(p))), p, only(p, wanted)), point)
    return found[-1] if found else None


def vjp(
    function: Callable[[PyTree], PyTree], point: PyTree, wanted: PyTree, cotangents: PyTree
) -> PyTree:
    """The cotangents of the argument's part `wanted`, from those of a part of the result."""
    moving = only(point, wanted)
    _, back = jax.vjp(lambda part: only(function(fill(part, point)), cotangents), moving)
    return back(cotangents)[0]
