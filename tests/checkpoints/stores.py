"""The ways to save a tree and get it back. Each takes the tree, a target like it, and a folder."""

import pickle

import orbax.checkpoint as ocp
import pytest
from flax import serialization


def through_pickle(tree, target, folder):
    return pickle.loads(pickle.dumps(tree))


def through_flax(tree, target, folder):
    return serialization.from_bytes(target, serialization.to_bytes(tree))


def through_orbax(tree, target, folder):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree, force=True)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "checkpoint", target)


def through_orbax_without_a_target(tree, target, folder):
    return through_orbax(tree, None, folder)


STORES = [through_pickle, through_flax, through_orbax, through_orbax_without_a_target]
every_store = pytest.mark.parametrize("store", STORES)
