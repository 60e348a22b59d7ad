"""A user's function as data, and what can be read from its trace."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from gradtx.core.module import Module, data, static
from gradtx.tree import PyTree

_JAX_SOURCE = os.path.dirname(jax.__file__) + os.sep


class Traced(Module):
    """A function whose pytree leaves are all the arrays that it closed over."""

    captured: list[Any] = data()
    jaxpr: Any = static()
    result_shape: Any = static()

    def __call__(self, *args: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(self.jaxpr, self.captured, *jax.tree.leaves(args))
        return self.result_shape.unflatten(results)

    @property
    def result_types(self) -> PyTree:
        return self.result_shape.unflatten(var.aval for var in self.jaxpr.outvars)

    @property
    def has_foreign_derivatives(self) -> bool:
        """Whether it has a derivative rule from outside JAX, which need not be a true one."""
        return any(
            not (function.debug_info.func_filename or "").startswith(_JAX_SOURCE)
            for equation in _equations(self.jaxpr)
            if equation.primitive.name.startswith(("custom_jvp", "custom_vjp"))
            for function in equation.params.values()
            if hasattr(function, "debug_info")
        )

    @property
    def recomputed_bytes(self) -> int:
        """The size of all that its largest `jax.checkpoint` block computes."""
        blocks = [e for e in _equations(self.jaxpr) if "prevent_cse" in e.params]
        return max((_computed_bytes(block.params["jaxpr"]) for block in blocks), default=0)


def trace(function: Callable[..., PyTree], *args: PyTree) -> Traced:
    # A new function each time, or JAX would reuse a trace with stale captured values.
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    return Traced(list(map(on_mesh, closed.consts)), closed.jaxpr, jax.tree.structure(shapes))


def on_mesh(x: Any) -> Any:
    """JAX cannot `vmap` over an Explicit axis the cotangent of a value that is on no mesh."""
    stray = isinstance(x, jax.core.Tracer) and jax.typeof(x).sharding.mesh.empty
    return (
        jax.reshard(x, jax.P()) if stray and jax.sharding.get_abstract_mesh().explicit_axes else x
    )


def size_in_bytes(tree: PyTree) -> int:
    return sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(tree))


def new_result_bytes(function: Callable[..., PyTree], *args: PyTree) -> int:
    """The size of the results, less those that are arguments or repeats."""
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    results = {var for var in jaxpr.outvars if isinstance(var, core.Var)}
    return size_in_bytes([var.aval for var in results - {*jaxpr.invars, *jaxpr.constvars}])


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def _computed_bytes(jaxpr: Any) -> int:
    return size_in_bytes([var.aval for e in _equations(jaxpr) for var in e.outvars])
