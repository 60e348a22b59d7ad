"""Rules that draw random numbers. The state holds the key's raw data, as checkpoints need."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from gradtx.core.leaf import Leaf
from gradtx.core.link import Node
from gradtx.core.rule import Rule
from gradtx.core.scope import Leaves, Scope


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Seed:
    """A key that is no pytree leaf, so that `jax.grad` and Flax can take the optimizer."""

    value: int | tuple[int, ...]
    impl: str | None = None


def seed() -> Any:
    """Declares a field that takes an int, or a typed or raw PRNG key. The default is 0."""
    metadata = {"static": False, "convert": _as_seed, "seed": True}
    return dataclasses.field(default=None, metadata=metadata)


def _as_seed(key: Any) -> Any:
    key = 0 if key is None else key
    if isinstance(key, _Seed | jax.core.Tracer):
        return key
    dtype = getattr(key, "dtype", np.dtype(type(key)) if isinstance(key, int) else np.dtype(object))
    if jnp.issubdtype(dtype, jax.dtypes.prng_key) and not key.shape:
        with jax.ensure_compile_time_eval():
            return _Seed(tuple(jax.random.key_data(key).tolist()), str(jax.random.key_impl(key)))
    if not jnp.issubdtype(dtype, jnp.integer) or np.ndim(key) > 1:
        raise ValueError(f"must be an int or one PRNG key, got {key!r}.")
    return _Seed(tuple(key.tolist()) if np.ndim(key) else int(key))


def _as_key(held: Any) -> Array:
    value: Any
    value, impl = (held.value, held.impl) if isinstance(held, _Seed) else (held, None)
    if jnp.issubdtype(getattr(value, "dtype", int), jax.dtypes.prng_key):
        return value
    if not np.ndim(value):
        return jax.random.key(value)
    return jax.random.wrap_key_data(jnp.asarray(value, jnp.uint32), impl=impl)


class RandomRule(Rule):
    """A rule with a `seed()` field. `leaf.own_key` is new at each step."""

    @property
    def first_key(self) -> Array:
        """The `seed()` field, as a typed key."""
        return _as_key(
            next(vars(self)[f.name] for f in dataclasses.fields(self) if "seed" in f.metadata)
        )

    def split(self, key: Array, leaves: int) -> Array:
        """The leaves' keys. The first half of `jax.random.split(key)` is kept for the next step."""
        return jax.random.split(jax.random.split(key)[1], leaves)

    def shared(self) -> dict[str, ArrayLike]:
        return {"rng_key": jax.random.key_data(self.first_key)}

    def conclude(self, sums: dict[str, Array], tree: Leaf) -> dict[str, Array]:
        return {"rng_key": jax.random.key_data(jax.random.split(self._typed(tree.rng_key))[0])}

    @property
    def takes_rows(self) -> bool:
        return False

    def advance(self, grads: Leaves, node: Node, scope: Scope) -> Node:
        # Each shard would draw the same numbers.
        scope.refuse_shards(self.name, grads)
        return super().advance(grads, node, scope)

    def _typed(self, raw: Array) -> Array:
        return jax.random.wrap_key_data(raw, impl=jax.random.key_impl(self.first_key))

    def _deal(self, grads: Leaves, node: Node) -> dict[int, dict[str, Any]]:
        keys = self.split(self._typed(node.own["rng_key"]), len(grads))
        return {i: {"own_key": key} for i, key in zip(sorted(grads), keys, strict=True)}
