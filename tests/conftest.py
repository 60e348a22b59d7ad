import gc
import os
from pathlib import Path

import hypothesis
import jax
import pytest

collect_ignore = ["h100"]

jax.config.update("jax_num_cpu_devices", 4)
# Nearly all of the tests' time goes to compiling tiny programs. This only skips LLVM's passes.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)

_FLAGS = ["--xla_cpu_parallel_codegen_split_count=1"]
if jax.__version_info__ < (0, 11):
    # The older code generator takes half the time. The newest JAX, which CI runs too, lacks it.
    _FLAGS.append("--xla_cpu_use_fusion_emitters=false")
# On a GPU, the workers share its memory, and the tolerances are for full-precision products.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ["XLA_FLAGS"] = " ".join([*_FLAGS, os.environ.get("XLA_FLAGS", "")])
if jax.default_backend() != "cpu":
    jax.config.update("jax_default_matmul_precision", "highest")

hypothesis.settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


def pytest_addoption(parser):
    about = "on the CPU, run the branches that this platform gets"
    parser.addoption("--branches-of", choices=["cuda", "tpu"], help=about)


def pytest_configure(config):
    def chosen(*args, default, **branches):
        return branches.get(platform, default)(*args)

    if platform := config.getoption("--branches-of"):
        jax.lax.platform_dependent = chosen


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sends tests that share compiled programs to one worker: a catalogue entry's, or a file's."""
    from tests.contract import catalogue  # not before JAX is configured

    for item in items:
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(item.path.name))
        (name,) = item.get_closest_marker("xdist_group").args
        if tx := catalogue.TRANSFORMATIONS.get(name):
            # So that `-k` finds a rule inside the composition that stands for it.
            item.extra_keyword_matches.update(link.name for link in tx.walk())


def pytest_collection_finish():
    # Tracing makes many objects, and each full collection would visit all of JAX's caches.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


def _listen_for_compilations():
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def compilations():
    """A list that gains an item whenever XLA compiles a program."""
    yield from _listen_for_compilations()


@pytest.fixture(scope="session")
def _recent_compilations():
    yield from _listen_for_compilations()


@pytest.fixture(autouse=True)
def _release_compiled_programs(_recent_compilations):
    # Each program holds memory mappings, of which Linux allows a process 65,530.
    yield
    if len(_recent_compilations) >= 20:
        _recent_compilations.clear()
        mappings = Path("/proc/self/maps")
        if mappings.exists() and mappings.read_bytes().count(b"\n") > 35_000:
            jax.clear_caches()
            gc.collect()
