"""mypy and pyright, from the `lint` extra, on a user's scripts."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT

OPTIONS = {"mypy": ["--check-untyped-defs"], "pyright": ["--pythonpath", sys.executable]}


@pytest.mark.exhaustive
@pytest.mark.parametrize("checker", OPTIONS)
def test_it_reports_every_planted_mistake_and_nothing_else(checker):
    pytest.importorskip(checker)
    files = ["tests/typing/mistakes.py", "tests/typing/valid.py"]
    command = [sys.executable, "-m", checker, *OPTIONS[checker], *files]
    report = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    found = set(re.findall(r"(\w+)\.py:(\d+)(?::\d+ -|:) error", report))
    lines = enumerate((ROOT / files[0]).read_text().splitlines(), 1)
    assert found == {("mistakes", str(n)) for n, line in lines if line.startswith("gradtx.")}, (
        report
    )
