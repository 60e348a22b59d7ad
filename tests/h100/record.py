"""Records optax's counts for the shared recipes: `python -m tests.h100.record`.

They depend only on the pinned versions of JAX and optax, and take minutes to compile.
"""

import json
import os
from pathlib import Path

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import optax

from benchmarks.gpu import cases
from benchmarks.gpu.counts import measure

FILE = Path(__file__).with_name("optax_counts.json")
VERSIONS = {"jax": jax.__version__, "optax": optax.__version__}
COUNTS = "bytes", "kernels", "temporaries"

FEW = {"up": {"kernel": (384, 768), "bias": (768,)}, "down": {"kernel": (768, 384)}}
FEW |= {"norms": [(384,)] * 4}
SHARED = cases.RECIPE_CASES | cases.CATALOGUE_CASES
RESNET = "ResNet-50, clip + AdamW"

if __name__ == "__main__":
    found = {name: measure(case, optax, FEW) for name, case in SHARED.items()}
    found[RESNET] = measure(cases.TRAINING_CASES[RESNET], optax)
    rows = {name: {k: round(counts[k], 3) for k in COUNTS} for name, counts in found.items()}
    lines = (
        f" {json.dumps(k)}: {json.dumps(x)}" for k, x in ({"versions": VERSIONS} | rows).items()
    )
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")
