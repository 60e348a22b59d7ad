"""The optimizers that are timed. Each is written once, for either library."""

from collections.abc import Callable
from typing import NamedTuple

RATE = 1e-3
WINDOW = 8


class Recipe(NamedTuple):
    build: Callable
    passes: float
    """The fewest times that a step must read or write as many bytes as the params have."""
    window: int = 1
    """How many calls make one update."""
    agrees: bool = True
    """Whether the libraries should end at the same params."""


def adamw(lib):
    return lib.adamw(RATE, weight_decay=0.1)


def clipped(lib):
    return lib.chain(lib.clip_by_global_norm(1.0), adamw(lib))


RECIPES = {
    # Read g; read and write p and both moments.
    "AdamW": Recipe(adamw, 7),
    # Read g once more, for its norm.
    "clip + AdamW": Recipe(clipped, 8),
    # Read g, and read and write the mean; once in a window, AdamW on the mean.
    "accumulate + clip + AdamW": Recipe(
        lambda lib: lib.MultiSteps(clipped(lib), WINDOW), 3 + 7 / WINDOW, WINDOW
    ),
    "AdamW if finite": Recipe(lambda lib: lib.apply_if_finite(adamw(lib), 5), 8),
    "centered RMSprop": Recipe(lambda lib: lib.rmsprop(RATE, centered=True, momentum=0.9), 9),
    "Adadelta": Recipe(lambda lib: lib.adadelta(1.0), 7),
    "Lion": Recipe(lambda lib: lib.lion(RATE), 5),
    # Once the norms are known, read p and both moments again.
    "LAMB": Recipe(lambda lib: lib.lamb(RATE, weight_decay=0.1), 10),
    # Read g for the factors, for the clipping and for the step; read p for its size and the step.
    "Adafactor": Recipe(lambda lib: lib.adafactor(RATE), 6),
    # optax has 1 − b2 where the authors have b2. At 0.5 they agree, but there optax is slower.
    "Adan": Recipe(lambda lib: lib.adan(RATE), 11, agrees=False),
}


def step_function(lib, tx):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return lib.apply_updates(params, updates), state

    return step


def one_call(lib, tx):
    """A step through `apply_gradients`, if the library has it."""
    if not hasattr(lib, "apply_gradients"):
        return step_function(lib, tx)
    return lambda params, state, grads: lib.apply_gradients(tx, grads, state, params)
