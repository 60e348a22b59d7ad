"""A hand-written reverse pass that, unlike `jax.custom_vjp`, leaves forward mode working.

The function's JVP hands its tangents to one linear operation. Evaluated, that operation runs plain
forward mode; transposed, it runs the hand-written pass.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from gradtx.meta.partial import fill, floats, jvp, only, vjp
from gradtx.pytrees import PyTree, flatten


def with_pullback(
    function: Callable[[PyTree], PyTree],
    recording: Callable[[PyTree, PyTree], tuple[PyTree, PyTree]],
    pullback: Callable[[PyTree, PyTree, PyTree, PyTree], PyTree],
    pushforward: Callable[[PyTree, PyTree], PyTree] | None = None,
) -> Callable[[PyTree], PyTree]:
    """`function` of one tree of arrays, with its own reverse pass. None may close over a tracer.

    Args:
        function: What is computed, and what forward mode differentiates.
        recording: Takes `(point, wanted)`. Returns the result, and a record for the reverse pass.
        pullback: Takes `(point, record, wanted, cotangents)`, and acts like `partial.vjp`.
        pushforward: Takes `(point, tangents)`. The default is `partial.jvp` of `function`.
    """
    pushforward = pushforward or functools.partial(jvp, function)

    def rule(primals: tuple[PyTree], tangents: tuple[PyTree]) -> tuple[PyTree, PyTree]:
        (point,) = primals
        given = jax.tree.map(lambda t: None if _is_zero(t) else t, tangents[0])
        wanted = jax.tree.map(lambda _: True, given)
        result, record = recording(point, wanted)
        known, known_shape = flatten((only(point, given), floats(result), point, record))
        moving, moving_shape = flatten(given)
        outputs, output_shape = flatten(floats(result))

        def forward(known: list[Array], moving: list[Array]) -> list[Array]:
            *_, point, _ = known_shape.unflatten(known)
            return jax.tree.leaves(pushforward(point, moving_shape.unflatten(moving)))

        def backward(known: list[Array], cotangents: list[Array | None]) -> list[Array | None]:
            *_, point, record = known_shape.unflatten(known)
            pulled = pullback(point, record, wanted, output_shape.unflatten(cotangents))
            return moving_shape.flatten_up_to(pulled)

        linear = _Linear(len(known), forward, backward, [jax.typeof(x) for x in outputs])
        moved = output_shape.unflatten(_linear_p.bind(*known, *moving, linear=linear))
        still = jax.tree.map(lambda x: zero_from_primal(x, symbolic_zeros=True), result)
        return result, fill(moved, still)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def with_plain_reverse(
    function: Callable[[PyTree], PyTree], plain: Callable[[PyTree], PyTree]
) -> Callable[[PyTree], PyTree]:
    """`function` and all its forward derivatives, reversed as those of an equal, `plain` one.

    JAX cannot reverse a loop that has no fixed length.
    """

    def derived(f: Callable[[PyTree], PyTree]) -> Callable[[PyTree], PyTree]:
        return lambda pair: jvp(f, *pair)

    def pushforward(*pair: PyTree) -> PyTree:
        return with_plain_reverse(derived(function), derived(plain))(pair)

    wrapped: Callable[[PyTree], PyTree] = with_pullback(
        function,
        lambda point, _: (wrapped(point), None),
        lambda point, _, *parts: vjp(plain, point, *parts),
        pushforward,
    )
    return wrapped


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, SymbolicZero | ad.Zero) or tangent.dtype == jax.dtypes.float0


@dataclasses.dataclass(frozen=True, eq=False)
class _Linear:
    """A map that is linear in the operands after the first `known`, and its transpose.

    Those first ones begin with the primals of the others, and then the primals of the results.
    """

    known: int
    forward: Callable[..., Any]
    backward: Callable[..., Any]
    types: list[Any]


def _evaluate(*operands: Any, linear: _Linear) -> list[Array]:
    return linear.forward(list(operands[: linear.known]), list(operands[linear.known :]))


def _transpose(cotangents: list[Any], *operands: Any, linear: _Linear) -> list[Array | None]:
    given = [None if _is_zero(c) else c for c in cotangents]
    if all(c is None for c in given):
        return [None] * len(operands)
    pulled = [None] * linear.known + linear.backward(list(operands[: linear.known]), given)
    return [c if ad.is_undefined_primal(x) else None for x, c in zip(operands, pulled, strict=True)]


def _differentiate(primals: Any, tangents: Any, *, linear: _Linear) -> Any:
    given = [None if _is_zero(t) else t for t in tangents]
    moving = [None if t is None else x for x, t in zip(primals, given, strict=True)]
    return jax.jvp(
        lambda part: _evaluate(*fill(part, list(primals)), linear=linear), (moving,), (given,)
    )


def _batch(axis: Any, operands: Any, dims: Any, *, linear: _Linear) -> Any:
    known_dims, moving_dims = list(dims[: linear.known]), list(dims[linear.known :])

    def mapped(function: Callable[..., Any], second_dims: Any) -> Any:
        options = {"axis_name": axis.name, "axis_size": axis.size, "spmd_axis_name": axis.spmd_name}
        return jax.vmap(function, (known_dims, second_dims), **options)

    def backward(known: list[Array], cotangents: list[Array | None]) -> list[Array | None]:
        lanes = mapped(linear.backward, 0)(known, cotangents)
        return [
            c if c is None else c.sum(0) if dim is None else jnp.moveaxis(c, 0, dim)
            for c, dim in zip(lanes, moving_dims, strict=True)
        ]

    # Only the results' types are needed here, so the map itself is not traced.
    like = jax.jit(mapped(lambda *_: list(map(ad.zeros_like_aval, linear.types)), moving_dims))
    shapes = like.trace(list(operands[: linear.known]), list(operands[linear.known :]))
    forward = mapped(linear.forward, moving_dims)
    lanes = _Linear(linear.known, forward, backward, list(shapes.jaxpr.out_avals))
    results = _linear_p.bind(*operands, linear=lanes)
    # Where JAX maps a `custom_jvp`, a tangent must have lanes only if its primal does.
    if any(t is not None and p is None for t, p in zip(moving_dims, known_dims, strict=False)):
        return results, [0] * len(results)
    own = [None if dim is None else 0 for dim in known_dims[len(moving_dims) :][: len(results)]]
    return [x[0] if dim is None else x for x, dim in zip(results, own, strict=True)], own


_linear_p = Primitive("linear_with_pullback")
_linear_p.multiple_results = True
_linear_p.def_impl(_evaluate)
_linear_p.def_abstract_eval(lambda *_, linear: [t.to_tangent_aval() for t in linear.types])
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate))
ad.primitive_transposes[_linear_p] = _transpose
ad.primitive_jvps[_linear_p] = _differentiate
batching.fancy_primitive_batchers[_linear_p] = _batch
