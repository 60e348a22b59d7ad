"""One of two processes that train a sharded model, save it, and resume from their last save."""

import argparse
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import gradtx

PROCESSES, STEPS, SAVE_EVERY, WIDTH = 2, 12, 4, 8


def optimizer():
    schedule = gradtx.warmup_cosine_decay_schedule(0.01, 0.1, 3, STEPS)
    adamw = gradtx.adamw(schedule, weight_decay=0.1)
    return gradtx.shard_state(gradtx.chain(gradtx.clip_by_global_norm(0.5), adamw), "data")


def random_rows(seed, shape, mesh):
    """An array whose first axis is spread over the devices of both processes."""
    whole = np.random.default_rng(seed).standard_normal(shape, np.float32)
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    return jax.make_array_from_callback(shape, sharding, lambda index: whole[index])


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["w"] + params["b"]) - jnp.sin(x)) ** 2)


def train(directory, report, stall_after):
    tx = optimizer()
    mesh = jax.make_mesh((jax.device_count(),), ("data",), (jax.sharding.AxisType.Auto,))
    params = {"w": random_rows(100, (WIDTH, WIDTH), mesh), "b": random_rows(101, (WIDTH,), mesh)}
    with jax.set_mesh(mesh):
        run = {"params": params, "state": tx.init(params)}

    # Fixed shardings give a resumed run the same program, and so the same order of sums.
    @jax.jit(donate_argnums=0, out_shardings=jax.tree.map(lambda x: x.sharding, run))
    def step(run, x):
        updates, state = tx.update(jax.grad(loss)(run["params"], x), run["state"], run["params"])
        return {"params": gradtx.apply_updates(run["params"], updates), "state": state}

    with ocp.CheckpointManager(directory) as manager:
        if manager.latest_step() is not None:
            run = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(run))
        first = int(run["state"].count)
        for done in range(first + 1, STEPS + 1):
            batch = random_rows(done, (16, WIDTH), mesh)
            with jax.set_mesh(mesh):
                run = jax.block_until_ready(step(run, batch))
            if done % SAVE_EVERY == 0:
                manager.save(done, args=ocp.args.StandardSave(run))
                manager.wait_until_finished()
            if done == stall_after:
                report.with_suffix(".stalled").touch()
                while True:
                    signal.pause()

    shards = {
        jax.tree_util.keystr(path): np.stack([shard.data for shard in x.addressable_shards])
        for path, x in jax.tree.leaves_with_path(run)
    }
    np.savez(report.with_suffix(".npz"), first=first, **shards)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--process", type=int, required=True)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--checkpoints", type=Path, required=True)
    parser.add_argument("--report", type=Path, required=True, help="the stem of its output files")
    parser.add_argument("--timeout", type=int, required=True, help="in seconds")
    parser.add_argument("--stall-after", type=int, help="the step after which to wait for a kill")
    args = parser.parse_args()

    # The alarm ends this process even if the test that started it has died.
    signal.alarm(args.timeout)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{args.port}"
    jax.distributed.initialize(
        address,
        PROCESSES,
        args.process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        initialization_timeout=args.timeout,
        heartbeat_timeout_seconds=args.timeout,
    )
    train(args.checkpoints, args.report, args.stall_after)
    jax.distributed.shutdown()


if __name__ == "__main__":
    main()
