"""Pytree classes, their fields and their hyperparameters."""
