"""optax under one flat namespace, as gradtx has it, and helpers to list cases."""

import itertools
import types

import optax
import optax.contrib

theirs = types.SimpleNamespace(**vars(optax.contrib) | vars(optax))
BOTH = (False, True)


def grid(name, fixed=(), **choices):
    combinations = itertools.product(*choices.values())
    return [(name, dict(fixed) | dict(zip(choices, c, strict=True))) for c in combinations]


def rate(count):
    return 0.1 * 0.9 ** count.astype(float)
