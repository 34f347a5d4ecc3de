import asyncio
import gc
import threading
import weakref

from shardstep.cluster.api.waking import from_any_thread


def test_a_burst_of_calls_wakes_the_loop_once_and_loses_none():
    async def main():
        loop, made, wake_ups = asyncio.get_running_loop(), [], []
        wake = loop.call_soon_threadsafe
        loop.call_soon_threadsafe = lambda call: wake_ups.append(wake(call))
        calls = [from_any_thread(lambda number=number: made.append(number)) for number in range(50)]
        for _ in range(2):
            thread = threading.Thread(target=lambda: [call() for call in calls])
            thread.start()
            thread.join()
            await asyncio.sleep(0)
        return made, len(wake_ups)

    assert asyncio.run(main()) == ([*range(50)] * 2, 2)


def test_a_closed_loop_is_not_called_and_not_kept():
    async def main():
        from_any_thread(asyncio.Event().set)()
        return from_any_thread(lambda: made.append(1)), weakref.ref(asyncio.get_running_loop())

    made = []
    call, loop = asyncio.run(main())
    call()
    del call
    gc.collect()
    assert not made and loop() is None
