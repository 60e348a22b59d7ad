"""A user's function as data, and what can be read from its trace."""

from collections.abc import Callable
from typing import Any

import jax
from jax.interpreters import partial_eval

from gradtx.core.module.base import Module, data, required, static
from gradtx.meta.programs import Program, equations, has_foreign_rule
from gradtx.pytrees import PyTree


class Traced(Module):
    """A function whose pytree leaves are all the arrays that it closed over."""

    captured: list[Any] = required(data())
    program: Program = required(static())
    result_shape: Any = required(static())

    def __call__(self, *args: PyTree) -> PyTree:
        results = jax.core.eval_jaxpr(self.jaxpr, self.captured, *jax.tree.leaves(args))
        return self.result_shape.unflatten(results)

    @property
    def jaxpr(self) -> Any:
        return self.program.jaxpr

    @property
    def result_types(self) -> PyTree:
        return self.result_shape.unflatten(var.aval for var in self.jaxpr.outvars)

    @property
    def has_foreign_derivatives(self) -> bool:
        return any(map(has_foreign_rule, equations(self.jaxpr)))

    @property
    def callbacks(self) -> list[Any]:
        """The equations whose results come from the host."""
        return self.program.callbacks

    @property
    def is_repeatable(self) -> bool:
        """False if a callback has side effects, or nothing but those to go by."""
        return all(e.invars and e.primitive.name != "io_callback" for e in self.callbacks)

    def reads(self, results: PyTree) -> list[bool]:
        """Which leaves of the arguments the results depend on, given a flag for each result."""
        return partial_eval.dce_jaxpr_consts(self.jaxpr, jax.tree.leaves(results))[2]


def trace(function: Callable[..., PyTree], *args: PyTree) -> Traced:
    # A new function each time, or JAX would reuse a trace with stale captured values.
    closed, shapes = jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*args)
    captured = list(map(on_mesh, closed.consts))
    return Traced(captured, Program(closed.jaxpr), jax.tree.structure(shapes))


def on_mesh(x: Any) -> Any:
    """JAX cannot `vmap` over an Explicit axis the cotangent of a value that is on no mesh."""
    stray = isinstance(x, jax.core.Tracer) and jax.typeof(x).sharding.mesh.empty
    return (
        jax.reshard(x, jax.P()) if stray and jax.sharding.get_abstract_mesh().explicit_axes else x
    )
