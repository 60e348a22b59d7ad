"""Tuning one optimizer on one task, and running it at several lengths."""

import functools
import itertools
import statistics
import time

import jax
import numpy as np

import gradtx

GRID = {
    "rate": [0.01 * 2 ** (n / 1.5) for n in range(-8, 8)],
    "b1": [0.5, 0.7, 0.8, 0.9, 0.95, 0.98],
    "decay": [0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0],
    "b2": [0.8, 0.9, 0.95, 0.99, 0.999],
}
START = {"rate": 8, "b1": 3, "decay": 3, "b2": 2}
SHARES = 0.375, 0.5, 0.75, 1.0
SEEDS = 1, 2, 3


def optimizer(build, settings, steps):
    """With a warm-up, and then a straight line to 0 at the end of the run."""
    schedule = gradtx.warmup_stable_decay_schedule(0, settings["rate"], 0.1 * steps, 0, 0.9 * steps)
    tuned = build(schedule, settings["b1"], settings["b2"], settings["decay"])
    return gradtx.chain(gradtx.clip_by_global_norm(1.0), tuned)


def final_loss(task, build, train, held_out, settings, steps, seed):
    tx = optimizer(build, settings, steps)
    first, order = jax.random.split(jax.random.key(seed))

    def step(n, carry):
        params, state = carry
        grads = jax.grad(task.loss)(params, task.batch(train, jax.random.fold_in(order, n)))
        return gradtx.apply_gradients(tx, grads, state, params)

    params = task.init(first)
    return task.loss(jax.lax.fori_loop(0, steps, step, (params, tx.init(params)))[0], held_out)


def compiled(task, build):
    """A function from the settings, the steps and a seed to the held-out loss at the end."""
    data = jax.device_put((task.train, task.held_out))
    run = jax.jit(functools.partial(final_loss, task, build))
    program = run.lower(*data, dict.fromkeys(GRID, 0.5), task.steps, 0).compile()
    return lambda *args: float(program(*data, *args))


def tuned(score, trials):
    """The best settings of a search that walks along one of them at a time, while that helps."""
    seen = {}

    def tried(place):
        if (key := tuple(place.values())) not in seen and len(seen) < trials:
            seen[key] = np.nan_to_num(score({k: GRID[k][n] for k, n in place.items()}), nan=np.inf)
        return seen.get(key, np.inf)

    best = START
    for name, move in 3 * list(itertools.product(GRID, (1, -1))):
        while 0 <= best[name] + move < len(GRID[name]):
            if tried(best) <= tried(neighbour := best | {name: best[name] + move}):
                break
            best = neighbour
    return {k: GRID[k][n] for k, n in best.items()}, len(seen)


def result(run, full_length, tuning_length, trials):
    """The tuned settings, and each seed's loss and the median time at each length."""
    settings, used = tuned(lambda settings: run(settings, tuning_length, 0), trials)
    lengths, losses, seconds = [round(share * full_length) for share in SHARES], [], []
    for steps in lengths:
        ends, times = [], [time.perf_counter()]
        for seed in SEEDS:
            ends.append(run(settings, steps, seed))
            times.append(time.perf_counter())
        losses.append(ends)
        seconds.append(statistics.median(np.diff(times)))
    return {"settings": settings, "trials": used, "steps": lengths, "losses": losses, "s": seconds}
