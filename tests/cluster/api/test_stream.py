import gc
import signal

import pytest

import shardstep.cluster.api.stream  # noqa: F401  It watches the garbage collector.


def test_an_interrupt_during_a_garbage_collection_is_not_lost():
    crowd = [[] for _ in range(500_000)]  # The collection must outlast the timer.
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
            gc.collect()
            sum(len(each) for each in crowd)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
