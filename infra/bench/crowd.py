"""Crowd a `shardstep serve` of its own, by gRPC and by HTTP: many streams at once, then waves of overload."""

import argparse
import asyncio
import json
import resource
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import grpc
import psutil

from shardstep.proto.v1 import generation_pb2 as pb
from shardstep.proto.v1.generation_pb2_grpc import GenerationStub

SAMPLING = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
Send = Callable[[list[int]], Awaitable[str]]
"""Gives how the request ended."""


async def by_grpc(channel: grpc.aio.Channel, prompt: list[int]) -> str:
    call = GenerationStub(channel).Generate(pb.GenerateRequest(tokens={"ids": prompt}, sampling=SAMPLING))
    try:
        return f"{sum([len(chunk.token_ids) async for chunk in call])} tokens"
    except grpc.aio.AioRpcError as error:
        return error.code().name


async def by_http(port: int, prompt: list[int]) -> str:
    """On a bare socket, since a client library would be what is measured."""
    body = json.dumps({"prompt": prompt, "stream": True, "stream_options": {"include_usage": True}, **SAMPLING})
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST /v1/completions HTTP/1.0\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
    reply = (await reader.read()).decode()
    writer.close()
    if (status := reply.split()[1]) != "200":
        return status
    return f"{json.loads(reply.split('data: ')[-2].splitlines()[0])['usage']['completion_tokens']} tokens"


async def wave(send: Send, count: int, server: psutil.Process) -> str:
    began, peak = time.monotonic(), 0
    sending = asyncio.gather(*(send([10 + index % 90] * 4) for index in range(count)))
    while not sending.done():
        peak = max(peak, server.memory_info().rss)
        await asyncio.wait([sending], timeout=0.05)
    return f"{dict(Counter(sending.result()))} in {time.monotonic() - began:.1f} s; driver at {peak >> 20} MiB"


async def crowd(address: str, http_port: int, counts: list[int], server: psutil.Process) -> None:
    async with grpc.aio.insecure_channel(address) as channel:
        for name, send in (("gRPC", partial(by_grpc, channel)), ("HTTP", partial(by_http, http_port))):
            for count in counts:
                print(f"{name}, {count:,} at once: {await wave(send, count, server)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, default=2000, help="at once; the overload's max_queue is a tenth")
    parser.add_argument("--waves", type=int, default=10)
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    for max_queue, num_waves in ((args.streams, 1), (args.streams // 10, args.waves)):
        print(f"max_queue={max_queue}")
        flags = ["--model", args.model, "--max-queue", str(max_queue), "--port", "0", "--http-port", "0"]
        command = [Path(sys.executable).with_name("shardstep"), "serve", *flags]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
            try:
                url = next(line for line in server.stderr if "HTTP is at" in line)
                address, counts = next(server.stderr).split()[-1], [args.streams] * num_waves
                asyncio.run(crowd(address, int(url.rpartition(":")[2]), counts, psutil.Process(server.pid)))
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
