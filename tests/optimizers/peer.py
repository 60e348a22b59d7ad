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


def _scale_by_rprop(*args, **options):
    """optax stores the right step, and returns the one before."""
    late = optax.scale_by_rprop(*args, **options)

    def update(grads, state, params=None):
        state = late.update(grads, state)[1]
        return state.prev_updates, state

    return optax.GradientTransformation(late.init, update)


def _schedule_free(base, learning_rate, *args, **options):
    """optax reads the weights' schedule one step ahead."""
    behind = (lambda n: learning_rate(n - 1)) if callable(learning_rate) else learning_rate
    return theirs.schedule_free(base, behind, *args, **options)


corrected = types.SimpleNamespace(**vars(theirs))
"""optax with the faults undone that can be undone from outside. The states keep their form."""
corrected.scale_by_rprop = _scale_by_rprop
corrected.rprop = lambda *args, **options: optax.chain(
    _scale_by_rprop(*args, **options), optax.scale(-1.0)
)
corrected.schedule_free = _schedule_free
