"""Single leaves: which ones train, whether a gradient fits, and new state for them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from gradtx.numerics import working_dtype


def is_float(x: Any) -> bool:
    """Whether x is a real or complex floating-point array."""
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.inexact)


def is_float0(x: Any) -> bool:
    """Whether x is what `jax.grad` returns for an integer leaf."""
    return getattr(x, "dtype", None) == jax.dtypes.float0


def fill_like(param: Array, value: ArrayLike, dtype: DTypeLike) -> Array:
    """A new array with the parameter's shape and sharding, which `full_like` loses under `jit`."""
    template = param if jnp.issubdtype(dtype, jnp.complexfloating) else param.real
    return jnp.where(
        False, jax.lax.stop_gradient(template).astype(dtype), jnp.asarray(value, dtype)
    )


def storage_dtype(working: np.dtype, requested: DTypeLike | None) -> np.dtype:
    """The type of a slot. A real type that the user asks for cannot hold a complex leaf."""
    if requested is None:
        return working
    if jnp.issubdtype(working, jnp.complexfloating):
        return np.promote_types(working_dtype(requested), np.complex64)
    return np.dtype(requested)


def as_dtype(dtype: DTypeLike | None) -> np.dtype | None:
    """Converts the argument of a field that holds an optional floating-point type."""
    if dtype is not None and not jnp.issubdtype(dtype, jnp.inexact):
        raise ValueError(f"must be a floating-point type, got {dtype!r}.")
    return None if dtype is None else np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def misfit(change: Any, param: Any, per_example: bool = False) -> str | None:
    """Why a gradient or an update cannot be applied to a parameter, which may be unknown."""
    if not isinstance(change, jax.Array) and not is_float0(change):
        return f"is a {type(change).__name__}, not an array."
    if per_example and not change.shape:
        return "has shape (), but must have the examples on its first axis."
    if param is None:
        return None
    if change.shape[per_example:] != (shape := getattr(param, "shape", ())):
        advice = " Each example's gradient is needed, on a first axis." * per_example
        return f"has shape {change.shape}, but the parameter has shape {shape}.{advice}"
    kind = getattr(param, "dtype", type(param).__name__)
    drops_imaginary = jnp.iscomplexobj(change) and not jnp.iscomplexobj(param)
    if is_float(change) and (drops_imaginary or not is_float(param)):
        return f"is {change.dtype}, but the parameter is {kind}, which cannot hold the result."
    if is_float0(change) and is_float(param):
        return f"is float0, as for an integer, but the parameter is {kind}."
    return None
