"""Counts the work of a step as XLA compiles it for H100s, or times it on a real GPU."""

import argparse
import importlib
import importlib.metadata
import os


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("command", choices=["counts", "times"])
    suites = "recipes and matrices; for counts, also catalogue, devices, training and losses"
    parser.add_argument("--suites", nargs="+", help=suites)
    parser.add_argument("--trees", nargs="+", default=["decoder"], help="from benchmarks/trees.py")
    parser.add_argument("--only", nargs="+", help="the rows to run")
    args = parser.parse_args()
    if args.command == "counts":
        # Before JAX starts, so that its plugin looks for no CUDA library.
        os.environ["JAX_PLATFORMS"] = "cpu"
    module = importlib.import_module(f"benchmarks.gpu.{args.command}")
    for given, known in (args.suites or [], module.SUITES), (args.trees, module.TREES):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {list(known)}")

    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("jax", "optax")))
    for suite in args.suites or module.SUITES:
        module.run(suite, args.trees, args.only)


if __name__ == "__main__":
    main()
