"""These tests need JAX's CUDA plugin, and none of the other tests' settings. See CONTRIBUTING.md."""

import os

os.environ["JAX_PLATFORMS"] = "cpu"
