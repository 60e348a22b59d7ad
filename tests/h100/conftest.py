"""These tests need the extra `h100`, and none of the other tests' settings."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
