"""A recording's gradients are the true ones, wherever it keeps checkpoints and whenever it dies."""

import functools
import gc
import itertools
import os
import shutil
import signal
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import gradtx
from gradtx.meta import record
from tests.meta.recorded import HYPER, STEPS, batch_fn, query, start, step_fn
from tests.support import ROOT, assert_close, central_differences

slow = pytest.mark.exhaustive


def test_queries_match_central_differences(x64, capsys):
    step, first = jax.jit(step_fn), start()

    def final(point):
        carry = first | {"params": point[0]}
        for t in range(STEPS):
            carry = step(carry, point[1], batch_fn(t))
        return carry

    run = record(step_fn, first, HYPER, batch_fn, steps=STEPS, memory_budget=2500)
    assert_close(run.carry["params"], final((first["params"], HYPER))["params"], rtol=1e-12)
    for each in query, lambda carry: carry["state"].mu["v"][0]:
        expected = central_differences(lambda x, f=each: f(final(x)), (first["params"], HYPER))
        of_start, of_hyper = run.grad(each)
        assert_close((of_start["params"], of_hyper), expected, rtol=1e-5, atol=1e-7)
    assert of_start["key"] is of_start["state"].count is None
    assert all(
        f"{word}: 100%" in shown
        for shown in [capsys.readouterr().err]
        for word in ("Recording", "Reversing")
    )


SIZE = 50_000


def growth(carry, rate, factor):
    return carry * (1 + rate * factor)


def grown(steps, batch_fn=lambda t: 1.0, start=None, **options):
    start = np.ones(SIZE, np.float32) if start is None else start
    return record(growth, start, 0.01, batch_fn, steps=steps, progress=False, **options)


def assert_true_gradient(run, steps, **options):
    of_start, of_rate = run.grad(lambda carry: carry[0], **options)
    expected = 1.01**steps, 1.01**steps, steps * 1.01 ** (steps - 1)
    assert_close((run.carry[0], of_start[0], of_rate), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("steps", "slots", "most_runs"), [(0, 2, 0), (1, 2, 2), (9, 2, 6), (30, 30, 2), (256, 16, 4)]
)
def test_memory_and_replays_are_bounded(steps, slots, most_runs, monkeypatch):
    held, on_device, visits = [], [], []
    copy = np.array

    def counted(x, *args, **options):
        result = copy(x, *args, **options)
        if result.size == SIZE:
            held.append(weakref.ref(result))
            # On a CPU, the carry that was last reversed may still share its checkpoint's memory.
            assert sum(ref() is not None for ref in held) <= slots + 1
        return result

    def watching(t):
        visits.append(t)
        on_device.append(sum(x.size == SIZE for x in jax.live_arrays()))
        return 1.0

    gc.collect()
    monkeypatch.setattr(np, "array", counted)
    run = grown(steps, watching, jnp.ones(SIZE), memory_budget=4 * SIZE * slots)
    assert_true_gradient(run, steps)
    assert max(on_device) <= 4
    assert len(visits) - 1 <= most_runs * steps
    assert len(held) >= min(steps, slots) * 3 // 4


def test_the_adjoints_options():
    norms = []
    of_start, _ = grown(5).grad(lambda c: c[0], adjoint_decay=0.5, report_adjoint=norms.append)
    assert_close((of_start[0], norms), (0.505**5, [1.01 * 0.505 ** np.arange(4, -1, -1)]))


def test_a_replay_that_differs_is_refused():
    with pytest.raises(ValueError, match=r"batch_fn\(0\) is not the batch that was recorded"):
        grown(1, lambda _, n=itertools.count(): float(next(n))).grad(jnp.sum)  # noqa: B008

    def drawing(carry, _, t, n=itertools.count()):  # noqa: B008
        return carry + jax.pure_callback(lambda _: np.float32(next(n)), carry, t)

    for budget in 8, None:
        run = record(drawing, 0.0, None, float, steps=4, memory_budget=budget, progress=False)
        with pytest.raises(RuntimeError, match=r"replay of step \d does not reproduce"):
            run.grad(jnp.sum)


def files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@slow
def test_a_directory_keeps_its_budget_refuses_other_runs_and_recovers_from_damage(tmp_path):
    sizes = []

    def watching(t):
        sizes.append(sum(map(len, files(tmp_path).values())))
        return 1.0

    options = {"directory": tmp_path, "memory_budget": 12 * SIZE, "disk_budget": 30 * SIZE}
    end = (run := grown(20, watching, **options)).carry
    assert_true_gradient(run, 20)
    assert 0 < max(sizes) < 30 * SIZE
    before = files(tmp_path)
    others = {
        "steps": lambda: grown(21, **options),
        "carry": lambda: grown(20, start=np.full(SIZE, 2, np.float32), **options),
        "hyper": lambda: record(growth, np.ones(SIZE), 0.02, lambda t: 1.0, steps=20, **options),
        "step_fn": lambda: record(
            lambda c, *_: c, np.ones(SIZE), 0.01, lambda t: 1.0, steps=20, **options
        ),
        r"batch_fn\(13\)": lambda: grown(20, lambda t: 1.0 + (t == 13), **options),
    }
    for name, other in others.items():
        with pytest.raises(ValueError, match=f"(differs in |record: ){name}"):
            other()
    with pytest.raises(ValueError, match="holds other files"):
        grown(20, directory=tmp_path / "carry-20")
    assert files(tmp_path) == before

    shutil.rmtree(tmp_path / "carry-5")
    shutil.copytree(tmp_path / "carry-15", tmp_path / "carry-5")
    (tmp_path / "carry-10").rename(tmp_path / "carry-10.orbax-checkpoint-tmp")
    for path, contents in files(tmp_path / "carry-20").items():
        path.write_bytes(contents[: len(contents) // 2])
    run = grown(20, **options)
    assert (run.carry == end).all()
    assert_true_gradient(run, 20)
    assert {x.name for x in tmp_path.iterdir()} == {
        "recording.json",
        *(f"carry-{t}" for t in (5, 10, 15, 20)),
    }


@slow
def test_a_run_that_is_killed_in_both_passes_ends_bit_for_bit_where_an_unbroken_one_does(tmp_path):
    def launch(name, step=-1, visit=0):
        command = [
            sys.executable,
            "-m",
            "tests.meta.recorded",
            tmp_path / name,
            str(step),
            str(visit),
        ]
        cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path / "programs")}
        cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
        return subprocess.run(
            command, cwd=ROOT, env=os.environ | cache, capture_output=True, text=True
        )

    unbroken = launch("unbroken")
    assert unbroken.returncode == 0, unbroken.stderr
    assert launch("killed", 14, 1).returncode == -signal.SIGKILL
    # Its first visit checks the batches that were recorded, and the second is the query's.
    second = launch("killed", 5, 2)
    assert second.returncode == -signal.SIGKILL, second.stderr
    assert "Reversing" in second.stderr
    (visits, ends), (all_visits, expected) = (
        launch("killed").stdout.split(),
        unbroken.stdout.split(),
    )
    assert ends == expected
    assert int(visits) < int(all_visits)


@slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_carry(kind, tmp_path):
    tx = gradtx.adam(0.1)

    def step(carry, scale, x):
        grads = jax.grad(lambda p: jnp.cos(scale * p * x).sum())(carry[0])
        return gradtx.apply_gradients(tx, grads, carry[1], carry[0])

    def slopes(params, **options):
        run = record(
            step,
            (params, tx.init(params)),
            1.0,
            lambda t: np.cos(t + np.arange(8.0)),
            steps=6,
            progress=False,
            **options,
        )
        of_start, of_scale = run.grad(lambda carry: carry[0].sum())
        return run.carry[0], of_start[0], of_scale

    expected, mesh = slopes(np.arange(1.0, 9)), jax.make_mesh((4,), ("x",), (kind,))
    with jax.set_mesh(mesh):
        params = jax.device_put(jnp.arange(1.0, 9), jax.P("x"))
        found = slopes(params, directory=tmp_path, memory_budget=250, disk_budget=1e5)
    assert_close(found, expected, rtol=1e-4, atol=1e-5)
    assert found[0].sharding == found[1].sharding == params.sharding


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (functools.partial(grown, 3, memory_budget=SIZE), "memory_budget is 50,000 bytes"),
        (functools.partial(grown, 3, disk_budget=1e9), "needs a directory"),
        (functools.partial(grown, 3, [1.0] * 3), "batch_fn must be a function"),
        (lambda: grown(1).grad(lambda carry: carry), "query must return a real scalar"),
        (lambda: jax.grad(lambda x: grown(1, start=x).carry)(1.0), "use meta.scan"),
    ],
)
def test_bad_input_is_named(call, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        call()
