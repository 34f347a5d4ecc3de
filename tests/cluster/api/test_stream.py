import gc
import signal

import pytest

import shardstep.cluster.api.stream  # noqa: F401  It watches the garbage collector.


@pytest.fixture
def only_our_callbacks():
    """hypothesis has one that swallows interrupts."""
    callbacks = gc.callbacks[:]
    gc.callbacks[:] = [each for each in callbacks if "hypothesis" not in str(getattr(each, "__module__", ""))]
    yield
    gc.callbacks[:] = callbacks


def test_an_interrupt_during_a_garbage_collection_is_not_lost(only_our_callbacks):
    crowd = [[] for _ in range(500_000)]  # The collection must outlast the timer.
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            for _ in range(5):
                gc.collect()
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
        crowd.clear()
