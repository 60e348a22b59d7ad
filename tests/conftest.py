import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
# Nearly all of the tests' time goes to compiling tiny programs. This only skips LLVM's passes.
jax.config.update("jax_disable_most_optimizations", True)

hypothesis.settings.register_profile(
    "quick", max_examples=40, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("quick")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def compilations():
    """A list that gains an item whenever XLA compiles a program."""
    events = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    # Each program holds memory mappings, of which a process may have only so many.
    yield
    jax.clear_caches()
