"""A run on two processes is killed, resumes from Orbax, and ends where an unbroken run ends."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from tests.checkpoints.worker import PROCESSES, SAVE_EVERY, STEPS, WIDTH
from tests.support import ROOT

TIMEOUT = 300  # seconds for each launch, which needs about ten on an idle machine


@contextlib.contextmanager
def reserved_port():
    """The socket never listens: the coordinator can share its port, but no one else is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@contextlib.contextmanager
def launched(checkpoints, reports, *options):
    """The running workers. Any that outlive the block are killed."""
    reports.mkdir()
    # gRPC would send even a connection to 127.0.0.1 through a proxy.
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    with contextlib.ExitStack() as stack:
        port, workers = stack.enter_context(reserved_port()), []
        for index in range(PROCESSES):
            command = [sys.executable, "-m", "tests.checkpoints.worker", *options]
            command += [f"--process={index}", f"--port={port}", f"--timeout={TIMEOUT}"]
            command += [f"--checkpoints={checkpoints}", f"--report={reports / str(index)}"]
            workers.append(
                stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=environment))
            )
            stack.callback(workers[-1].kill)
        yield workers


def wait_until(condition, workers):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert not any(worker.poll() for worker in workers), "A worker failed. See its stderr."
        assert time.monotonic() < deadline, "The workers are stuck."
        time.sleep(0.05)


def run_to_the_end(checkpoints, reports):
    """Each process's shards of the last params and state, and the step that it began at."""
    with launched(checkpoints, reports) as workers:
        wait_until(lambda: all(worker.poll() == 0 for worker in workers), workers)
    return [dict(np.load(reports / f"{index}.npz")) for index in range(PROCESSES)]


@pytest.mark.exhaustive
def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    checkpoints, reports = tmp_path / "checkpoints", tmp_path / "killed"
    with launched(checkpoints, reports, f"--stall-after={SAVE_EVERY + 2}") as workers:
        wait_until(lambda: len(list(reports.glob("*.stalled"))) == PROCESSES, workers)
        for worker in workers:
            worker.send_signal(signal.SIGKILL)
    # The second may see its coordinator die, and abort before its own signal comes.
    assert workers[0].returncode == -signal.SIGKILL

    resumed = run_to_the_end(checkpoints, tmp_path / "resumed")
    unbroken = run_to_the_end(tmp_path / "other checkpoints", tmp_path / "unbroken")
    for ours, theirs in zip(resumed, unbroken, strict=True):
        assert (ours.pop("first"), theirs.pop("first")) == (SAVE_EVERY, 0)
        assert ours["['state'].count"].tolist() == [STEPS, STEPS]
        assert ours["['params']['w']"].shape == (2, WIDTH // 4, WIDTH)
        assert all(np.isfinite(shards).all() for shards in ours.values())
        np.testing.assert_equal(ours, theirs)
