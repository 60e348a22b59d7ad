"""A user's function as data, and what can be read from its trace."""

import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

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
        return any(map(_is_foreign, _equations(self.jaxpr)))

    @property
    def passing_bytes(self) -> int:
        """An estimate of what it holds at once, besides what a backward pass would keep."""
        equations = list(_equations(self.jaxpr))
        largest = max((size_in_bytes([v.aval for v in e.outvars]) for e in equations), default=0)
        blocks = [
            _computed_bytes(e.params["jaxpr"]) for e in equations if "prevent_cse" in e.params
        ]
        return 3 * largest + 2 * max(blocks, default=0)

    def reads(self, results: PyTree) -> list[bool]:
        """Which leaves of the arguments the results depend on, given a flag for each result."""
        return partial_eval.dce_jaxpr_consts(self.jaxpr, jax.tree.leaves(results))[2]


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
    # On a CPU, XLA may keep a float32 copy of a 16-bit array.
    sizes = ((getattr(x, "shape", ()), x.dtype.itemsize) for x in jax.tree.leaves(tree))
    return sum(math.prod(shape) * (6 if size == 2 else size) for shape, size in sizes)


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


def _is_foreign(equation: Any) -> bool:
    if not equation.primitive.name.startswith("custom_jvp"):
        # JAX's own reverse rules wrap users' (`custom_gradient`) or bar forward mode (`odeint`).
        return equation.primitive.name.startswith("custom_vjp")
    functions = [x for x in equation.params.values() if hasattr(x, "debug_info")]
    return not all((f.debug_info.func_filename or "").startswith(_JAX_SOURCE) for f in functions)


def _computed_bytes(jaxpr: Any) -> int:
    return size_in_bytes([var.aval for e in _equations(jaxpr) for var in e.outvars])
