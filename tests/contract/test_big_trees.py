"""Large leaves, and many leaves of one shape, take their own paths to the same numbers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.contract.catalogue import (
    TRANSFORMATIONS,
    build,
    case,
    has_link,
    is_noisy,
    representatives,
)
from tests.optimizers.peer import theirs
from tests.support import assert_close, draw, scan_train, stack, step

# A leaf is large above 16,384 elements, and 16 are many. The 17th is left over from the batches.
LARGE = ("narrow", "wide")
MANY = tuple(f"w{n:02}" for n in range(17))
SHAPES = {"b": (3,), "narrow": (136, 128), "wide": (131, 133)} | dict.fromkeys(MANY, (2, 3))

# Their results change if a leaf is cut in two. Add a new rule here if its results do too.
READ_WHOLE_LEAVES = [
    *("scale_by_trust_ratio", "scale_by_factored_rms", "scale_by_novograd", "scale_by_sm3"),
    *("scale_by_muon", "scale_by_shampoo", "scale_by_soap", "scale_by_galore", "centralize"),
    *("clip_by_block_rms", "scale_by_param_block_rms", "scale_by_param_block_norm"),
    *("adaptive_grad_clip", "graft", "cautious", "scale_by_distance_over_gradients"),
    *("quantize_state", "scale_by_normuon", "scale_by_kron"),
]


def tree(seed, size=1.0):
    leaves = {name: size * x for name, x in draw(seed, shapes=SHAPES).items()}
    return leaves | {"narrow": leaves["narrow"].astype(jnp.bfloat16)}


# Small params, so that bfloat16 resolves their moves.
START, GRADIENTS = tree(0, 0.1), [tree(seed) for seed in (1, 2, 3)]


def as_type(trees, dtype):
    return jax.tree.map(lambda x: np.asarray(x).astype(dtype), trees)


def end_of_run(tx, params, gradients):
    return jax.jit(functools.partial(scan_train, tx))(params, stack(gradients))[0]


def as_few_small_leaves(name):
    def regrouped(tree):
        halves = {key: np.array_split(tree[key], 2) for key in LARGE}
        return halves | {"b": tree["b"], "many": np.concatenate([tree[key] for key in MANY])}

    end = end_of_run(TRANSFORMATIONS[name], regrouped(START), list(map(regrouped, GRADIENTS)))
    many = dict(zip(MANY, np.split(np.asarray(end["many"]), len(MANY)), strict=True))
    return many | {"b": end["b"]} | {key: np.concatenate(end[key]) for key in LARGE}


def by_optax(name):
    tx, peer = TRANSFORMATIONS[name], build(name, getattr(theirs, name.split("(")[0]))
    params, gradients = as_type((START, GRADIENTS), np.float32)
    if any(link.per_example for link in tx.walk()):
        gradients = [stack([grads, grads]) for grads in gradients]
    carry, jitted = (
        (params, jax.jit(peer.init)(params)),
        jax.jit(functools.partial(step, peer, lib=optax)),
    )
    for grads in gradients:
        carry = jitted(*carry, grads)
    return carry[0]


def in_float64(name):
    with jax.enable_x64():
        return end_of_run(TRANSFORMATIONS[name], *as_type((START, GRADIENTS), np.float64))


def reads_whole_leaves(tx):
    per_leaf = any(getattr(link, "per_leaf", None) is True for link in tx.walk())
    return per_leaf or is_noisy(tx) or has_link(tx, *READ_WHOLE_LEAVES)


def expectation(name):
    if not reads_whole_leaves(TRANSFORMATIONS[name]):
        return as_few_small_leaves(name)
    # The catalogue puts scale_by_muon inside gradtx's own mask. optax checks it as part of muon.
    has_peer = hasattr(theirs, name.split("(")[0]) and name != "scale_by_muon"
    return by_optax(name) if has_peer else in_float64(name)


@pytest.mark.filterwarnings("ignore:Specifying a key will be required")
@pytest.mark.parametrize(
    "name",
    [case(k, k, quick=k in ("chain", "lars")) for k in representatives(reads_whole_leaves)],
)
def test_large_and_many_leaves_move_as_expected(name):
    ends = end_of_run(TRANSFORMATIONS[name], START, GRADIENTS), expectation(name)
    assert jax.tree.map(lambda x: x.dtype, ends[0]) == jax.tree.map(lambda x: x.dtype, START)
    start, (ours, expected) = as_type((START, ends), np.float64)
    for key in SHAPES:
        largest_move = abs(expected[key] - start[key]).max()
        # A bfloat16 leaf may be rounded at each of the three steps.
        rtol, share = (3 * 2**-8, 1e-2) if key == "narrow" else (1e-6, 1e-4)
        assert_close({key: ours[key]}, {key: expected[key]}, rtol, share * largest_move)
