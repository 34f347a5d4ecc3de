import asyncio

import pytest

from shardstep import Sampling
from shardstep.cluster.api.buffer import ResultBuffer
from shardstep.cluster.api.results import Summary, Usage
from shardstep.cluster.serve.common import pacing


@pytest.mark.parametrize(("num_streams", "expected"), [(8, [[0], [1], [2], [3], []]), (9, [[0], [1, 2, 3]])])
def test_only_a_crowd_of_streams_pauses_and_never_before_a_first_chunk_or_an_end(monkeypatch, num_streams, expected):
    monkeypatch.setattr(pacing, "_SECONDS_PER_STREAM", 1000)
    monkeypatch.setattr(pacing, "_MAX_PAUSE_SECONDS", 1000)

    async def read(pacer, buffer):
        return [chunk.token_ids async for chunk in pacer.read(buffer)]

    async def run(pacer):
        buffers = [ResultBuffer("id", Sampling(), 1) for _ in range(num_streams)]
        readers = asyncio.gather(*(read(pacer, buffer) for buffer in buffers))
        await asyncio.sleep(0)
        for token in range(4):
            for buffer in buffers:
                with buffer.writing() as (log,):
                    log.token_ids.append(token)
            for _ in range(5):
                await asyncio.sleep(0)
        for buffer in buffers:
            buffer.finish(Summary(usage=Usage()), "length")
        return await asyncio.wait_for(readers, 60)

    pacer = pacing.Pacer()
    for _ in range(2):  # Streams that have ended count no more.
        assert asyncio.run(run(pacer)) == [expected] * num_streams
