"""Other systems' optimizers, with their own argument names, defaults and numbers."""

from gradtx.dialects import caffe2, libtorch, sonnet, torch

__all__ = ["caffe2", "libtorch", "sonnet", "torch"]
