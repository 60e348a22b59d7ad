"""Tunes each optimizer alike, and reports the steps and the time to AdamW's held-out loss.

The data are those of Debian's dict-gcide and dataset-fashion-mnist. On a CPU, pass --width 32.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp

from benchmarks.race.contestants import CONTESTANTS
from benchmarks.race.report import report
from benchmarks.race.runs import compiled, result
from benchmarks.race.tasks import TASKS


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.race", description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--data", type=Path, default="/usr/share", help="where Debian puts them")
    parser.add_argument("--width", type=int, default=128, help="of the models; a multiple of 32")
    parser.add_argument("--trials", type=int, default=20, help="tuning runs for each optimizer")
    parser.add_argument("--out", type=Path, default="race", help="a stopped race resumes from it")
    args = parser.parse_args()

    device = jax.devices()[0].device_kind
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    args.out.mkdir(parents=True, exist_ok=True)
    saved = args.out / f"{device}-{args.width}-{args.trials}.json".replace(" ", "-")
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for name in args.tasks:
        done = results.setdefault(name, {})
        if not (left := [x for x in dict.fromkeys(["AdamW", *args.only]) if x not in done]):
            continue
        task = TASKS[name](args.data, args.width, dtype)
        # All compiling ends before any timing begins.
        with ThreadPoolExecutor() as pool:
            runs = {x: pool.submit(compiled, task, CONTESTANTS[x]) for x in left}
        for x, run in runs.items():
            # Each is tuned at the length where it must do well.
            length = task.steps if x == "AdamW" else task.steps // 2
            done[x] = result(run.result(), task.steps, length, args.trials)
            saved.write_text(json.dumps(results))
            print(f"Finished {x} on the {name}.", flush=True)
    print(f"{device}, JAX {jax.__version__}, width {args.width}")
    report(results, args.out / "race.png")


if __name__ == "__main__":
    main()
