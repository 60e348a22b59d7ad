"""The helpers that programs written for optax call, beside its optimizers and losses."""
