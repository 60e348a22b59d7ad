"""Arithmetic and reductions on pytrees. `gradtx.tree` has the public ones."""

from gradtx.pytrees.arithmetic import where, zeros_like
from gradtx.pytrees.norms import ScaledNorm, all_finite, global_norm, scaled_norm
from gradtx.pytrees.reductions import vdot
from gradtx.pytrees.types import PyTree, flatten

__all__ = [
    "PyTree",
    "ScaledNorm",
    "all_finite",
    "flatten",
    "global_norm",
    "scaled_norm",
    "vdot",
    "where",
    "zeros_like",
]
