"""Saves a state for each case that has none: `python -m tests.checkpoints.record`."""

from flax import serialization

from tests.checkpoints import released
from tests.support import draw, draws, train

# The save falls inside every window of two steps, and the steps after it begin a new one.
STEPS_BEFORE, STEPS_AFTER = 3, 2


def record_new(cases, file):
    """Only appends, so what a release has saved stays as it is."""
    file.touch()
    known = released.read(file)
    for name, (tx, dtype) in cases.items():
        if name in known:
            continue
        gradients = draws(STEPS_BEFORE + STEPS_AFTER, dtype)
        params, state = train(tx, draw(0, dtype), gradients[:STEPS_BEFORE])
        arrays = {
            "params": params,
            "state": serialization.to_state_dict(state),
            "gradients": gradients[STEPS_BEFORE:],
            "next": released.go_on(tx, params, state, gradients[STEPS_BEFORE:]),
        }
        released.append(file, name, arrays)
        print(f"Recorded {name}")


if __name__ == "__main__":
    record_new(released.CASES, released.FILE)
