"""Gradients and updates that name the few rows of a table which they touch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.backend.indices import sealed, unsealed
from gradtx.backend.shards import explicit_spec
from gradtx.numerics import cast, gathered, sharded_like, widen


class _Rows:
    """The field `SparseRows.rows`, which reads as integers but is stored closed to arithmetic."""

    def __get__(self, sparse: Any, owner: Any) -> Any:
        if sparse is None:
            raise AttributeError("rows has no default.")
        return unsealed(vars(sparse)["rows"])

    def __set__(self, sparse: Any, rows: Any) -> None:
        if isinstance(rows, Array | np.ndarray | np.generic | list | tuple | range | int):
            rows = jnp.asarray(rows)
            rows = (
                sealed(rows) if jnp.issubdtype(rows.dtype, jnp.integer) or not rows.size else rows
            )
        vars(sparse)["rows"] = rows


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class SparseRows:
    """An array that is 0 outside some rows. The values of a repeated row add up.

    Use `gradtx.tree` for arithmetic on it. `jax.tree.map` would compute with the row numbers too,
    which is an error.

    Args:
        rows: Integers of any shape, as in `table[rows]`. Those past the end are padding.
        values: In the shape of `table[rows]`.
        shape: The table's shape. `update` can take it from the params, but `global_norm` needs it.

    Examples:
        >>> gradtx.SparseRows(jnp.array([2, 0, 2]), jnp.array([1.0, 2.0, 4.0]), (4,)).todense()
        Array([2., 0., 5., 0.], dtype=float32)
    """

    rows: Any = _Rows()
    values: Any  # type: ignore[misc]
    shape: tuple[int, ...] | None = None

    def todense(self) -> Array:
        """The whole array."""
        return densified(self)

    def __radd__(self, table: Any) -> Array:
        # Other libraries apply an update as `param + update`.
        return added(jnp.asarray(table), self)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        leaves = [(jax.tree_util.GetAttrKey(name), vars(self)[name]) for name in ("rows", "values")]
        return leaves, self.shape

    @classmethod
    def tree_unflatten(cls, shape: Any, leaves: Any) -> Self:
        sparse = object.__new__(cls)
        vars(sparse).update(zip(("rows", "values"), leaves, strict=True), shape=shape)
        return sparse


def is_sparse(x: Any) -> bool:
    """Whether x is a sparse array, which has pytree leaves of its own but stands for one."""
    # By module, since importing BCOO and BCSR takes longer than importing all of gradtx.
    return isinstance(x, SparseRows) or type(x).__module__.startswith("jax.experimental.sparse.bc")


class Entries(NamedTuple):
    """Places along the first axes of an array, in order and each once, and then padding."""

    indices: Array
    """A row of coordinates for each place."""
    shape: tuple[int, ...]

    @classmethod
    def merged(cls, sparse: Any, shape: tuple[int, ...] | None = None) -> tuple[Self, Array]:
        """The places that a sparse array names, and the sum of its values at each."""
        listed, values, shape = _listed(sparse, shape)
        ends = np.array(shape[: listed.shape[1]], listed.dtype)
        listed = jnp.where(_inside(listed, shape)[:, None], listed, ends[None])
        if not len(listed):
            return cls(listed, shape), values
        indices, place = jnp.unique(
            listed, axis=0, return_inverse=True, size=len(listed), fill_value=ends
        )
        entries = cls(indices, shape)
        return entries, entries.masked(jax.ops.segment_sum(values, place.ravel(), len(listed)))

    def masked(self, values: Array) -> Array:
        """Values for these places, with zeros at the padding."""
        inside = _inside(self.indices, self.shape)
        return jnp.where(inside.reshape(-1, *[1] * (values.ndim - 1)), values, 0)

    def take(self, table: Array) -> Array:
        """The table's values at these places."""
        rest = _sharding(table, (None, *explicit_spec(table)[self.indices.shape[1] :]))
        return gathered(self._at(table).get(mode="fill", fill_value=0, out_sharding=rest))

    def put(self, table: Array, values: Array) -> Array:
        """The table with new values at these places."""
        same = _sharding(table, explicit_spec(table))
        return self._at(table).set(cast(values, table.dtype), mode="drop", out_sharding=same)

    def dense(self, values: Array) -> Array:
        """An array with these values, and zeros elsewhere."""
        return self.put(jnp.zeros_like(values, shape=self.shape), values)

    def like(self, sparse: Any, values: Array) -> Any:
        """Values for these places, as the same kind of sparse array."""
        if isinstance(sparse, SparseRows):
            return SparseRows(self.indices[:, 0], values, self.shape)
        from jax.experimental.sparse import BCOO

        return BCOO((values, self.indices), shape=self.shape, indices_sorted=True)

    def _at(self, table: Array) -> Any:
        return table.at[tuple(self.indices.T)]


def merged(sparse: Any, shape: tuple[int, ...] | None = None) -> tuple[Entries, Array]:
    """`Entries.merged`, for a sparse array that has no parameter beside it."""
    if sparse.shape is None and shape is None:
        raise ValueError(
            "Outside update, a SparseRows needs its shape, which tells padding from rows. "
            "Write SparseRows(rows, values, table.shape)."
        )
    return Entries.merged(sparse, shape)


def map_values(function: Callable[[Array], Array], sparse: Any) -> Any:
    """A linear function of a sparse array."""
    if isinstance(sparse, SparseRows):
        return dataclasses.replace(sparse, values=function(jnp.asarray(sparse.values)))
    return jax.tree.map(lambda x: function(x) if x is sparse.data else x, sparse)


def concatenated(a: SparseRows, b: SparseRows) -> SparseRows:
    """a + b, as a list of the rows of both."""
    if None not in (a.shape, b.shape) and a.shape != b.shape:
        raise ValueError(f"Cannot add rows of tables of the shapes {a.shape} and {b.shape}.")
    rows = [x.rows.ravel() for x in (a, b)]
    values = [
        jnp.asarray(x.values).reshape(x.rows.size, *jnp.shape(x.values)[x.rows.ndim :])
        for x in (a, b)
    ]
    return SparseRows(jnp.concatenate(rows), jnp.concatenate(values), a.shape or b.shape)


def added(table: Array, sparse: Any) -> Array:
    """table + sparse, in the table's type."""
    indices, values, _ = _listed(sparse, table.shape)
    same = _sharding(table, explicit_spec(table))
    at = table.at[tuple(indices.T)]
    return at.add(
        cast(values, table.dtype), mode="drop", wrap_negative_indices=False, out_sharding=same
    )


def densified(sparse: Any, like: Array | None = None) -> Array:
    """A sparse array in full, in at least 32 bits, with the shape and sharding of `like`."""
    _, values, shape = _listed(sparse, None if like is None else like.shape)
    zeros = jnp.zeros_like(values, shape=shape)
    return added(zeros if like is None else sharded_like(zeros, like), sparse)


def _listed(sparse: Any, shape: tuple[int, ...] | None) -> tuple[Array, Array, tuple[int, ...]]:
    """Coordinates, widened values and the whole shape. An error's text follows the array's name."""
    own = None if sparse.shape is None else tuple(sparse.shape)
    if (shape := own if shape is None else shape) is None:
        raise ValueError("has rows of an unknown table. Pass the params, or give its shape.")
    if own not in (None, shape):
        raise ValueError(f"has shape {own}, but the parameter has shape {shape}.")
    if not isinstance(sparse, SparseRows):
        sparse = sparse.to_bcoo() if hasattr(sparse, "indptr") else sparse
        sparse = sparse.update_layout(n_batch=0) if sparse.n_batch else sparse
        return gathered(sparse.indices.astype(int)), gathered(_as_float(sparse.data)), shape
    rows, values = gathered(jnp.asarray(sparse.rows)), gathered(_as_float(sparse.values))
    if rows.size and not jnp.issubdtype(rows.dtype, jnp.integer):
        raise ValueError(f"has rows of type {rows.dtype}, but they must be integers.")
    if not shape or values.shape != rows.shape + shape[1:]:
        raise ValueError(
            f"has values of shape {values.shape}, which do not fit rows of shape {rows.shape} "
            f"in a table of shape {shape}."
        )
    rows = rows.astype(int).reshape(rows.size, 1)
    return jnp.where(rows < 0, rows + shape[0], rows), values.reshape(rows.size, *shape[1:]), shape


def _as_float(values: Any) -> Array:
    values = jnp.asarray(values)
    return widen(values if jnp.issubdtype(values.dtype, jnp.inexact) else values.astype(float))


def _inside(indices: Array, shape: tuple[int, ...]) -> Array:
    ends = np.array([shape[: indices.shape[1]]], indices.dtype)
    return ((indices >= 0) & (indices < ends)).all(1)


def _sharding(table: Array, spec: tuple[Any, ...]) -> Any:
    is_split = any(explicit_spec(table))
    return jax.typeof(table).sharding.update(spec=jax.P(*spec)) if is_split else None
