"""examples/pretrain.py, as a user runs it, on four devices."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.support import ROOT


@pytest.mark.exhaustive
def test_it_learns_and_a_killed_run_ends_where_an_unbroken_one_does(tmp_path):
    pytest.importorskip("flax.nnx", exc_type=ImportError)
    environment = os.environ | {
        "PYTHONPATH": str(ROOT),
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "programs"),
    }

    def start(name, steps=40):
        options = f"--tensor 2 --steps {steps} --save-every 8 --out".split()
        command = [sys.executable, ROOT / "examples/pretrain.py", *options, tmp_path / name]
        return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)

    def finished(name):
        errors = (process := start(name)).communicate()[1]
        assert process.returncode == 0, errors
        return errors, (tmp_path / name / "log.jsonl").read_text()

    _, unbroken = finished("unbroken")
    first, *_, last = map(json.loads, unbroken.splitlines())
    assert first["loss"] > 5
    assert last["loss"] < 2.6
    assert last["grad_norm"] > last["grad_norm/layers"] > 0

    with start("killed") as process:
        while not (tmp_path / "killed/checkpoints/8").exists() and process.poll() is None:
            time.sleep(0.01)
        time.sleep(0.1)
        process.kill()
    assert 8 <= (tmp_path / "killed/log.jsonl").read_text().count("\n") < 40
    progress, resumed = finished("killed")
    assert resumed == unbroken
    assert " 0/40" not in progress

    assert "holds a run with other settings" in start("killed", steps=50).communicate()[1]
