"""A user's function as data, and what can be read from its trace."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from gradtx.core.module.base import Module, data, required, static
from gradtx.pytrees import PyTree

_JAX_SOURCE = os.path.dirname(jax.__file__) + os.sep


class Traced(Module):
    """A function whose pytree leaves are all the arrays that it closed over."""

    captured: list[Any] = required(data())
    jaxpr: Any = required(static())
    result_shape: Any = required(static())

    def __call__(self, *args: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(self.jaxpr, self.captured, *jax.tree.leaves(args))
        return self.result_shape.unflatten(results)

    @property
    def result_types(self) -> PyTree:
        return self.result_shape.unflatten(var.aval for var in self.jaxpr.outvars)

    @property
    def has_foreign_derivatives(self) -> bool:
        """Whether it has a derivative rule from outside JAX, which need not be a true one."""
        return any(map(_is_foreign, equations(self.jaxpr)))

    @property
    def callbacks(self) -> list[Any]:
        """The equations whose results come from the host."""
        return [e for e in equations(self.jaxpr) if "callback" in e.primitive.name and e.outvars]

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


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def _is_foreign(equation: Any) -> bool:
    if not equation.primitive.name.startswith("custom_jvp"):
        # JAX's own reverse rules wrap users' (`custom_gradient`) or bar forward mode (`odeint`).
        return equation.primitive.name.startswith("custom_vjp")
    functions = [x for x in equation.params.values() if hasattr(x, "debug_info")]
    return not all((f.debug_info.func_filename or "").startswith(_JAX_SOURCE) for f in functions)
