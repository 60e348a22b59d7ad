"""The primitives: each is the maths of one leaf."""
