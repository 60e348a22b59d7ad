"""Transformations that are made of other transformations."""
