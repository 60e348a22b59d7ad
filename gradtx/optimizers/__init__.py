"""Optimizers: compositions of the rules, under optax's names and defaults."""
