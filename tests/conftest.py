import contextlib
import signal

import jax
import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("Agg")
# A shell starts background jobs with Ctrl-C ignored, and the tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def compile_quickly(request, monkeypatch):
    """Most of the tests' time is LLVM's, spent on loops that then run for a millisecond."""
    is_quick = not request.node.get_closest_marker("optimised")
    jax.config.update("jax_disable_most_optimizations", is_quick)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(is_quick))  # for a test's processes


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def compilations():
    """`with compilations() as seen:` collects one entry for each program that XLA compiles."""

    @contextlib.contextmanager
    def watch():
        seen = []

        def listen(event, duration, **details):
            if event.endswith("backend_compile_duration"):
                seen.append(details)

        jax.monitoring.register_event_duration_secs_listener(listen)
        try:
            yield seen
        finally:
            jax.monitoring.unregister_event_duration_listener(listen)

    return watch
