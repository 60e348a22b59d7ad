"""Other systems' optimizers, with their own argument names, defaults and numbers."""

from gradtx.arguments import TORCH_OPTIMIZERS, TORCH_SCHEDULERS
from gradtx.dialects import caffe2, libtorch, lr_scheduler, sonnet, torch
from gradtx.docstrings import complete

__all__ = ["caffe2", "libtorch", "sonnet", "torch"]


for _module in (libtorch, torch):
    complete(vars(_module), **TORCH_OPTIMIZERS)
complete(vars(lr_scheduler), **TORCH_SCHEDULERS)
complete(vars(sonnet))
