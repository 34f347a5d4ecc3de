"""The answer to one OpenAI call, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, TypeVar
from uuid import uuid4

from starlette.types import Receive, Send

from shardstep.cluster.api.checks import check_request
from shardstep.cluster.api.errors import ShardstepError, Unavailable, error_of
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.results import Choice, Error, Usage
from shardstep.cluster.api.waking import from_any_thread
from shardstep.cluster.openai.calls import Call, naming_fields
from shardstep.cluster.openai.encoding import json_pieces, to_json
from shardstep.cluster.openai.replies import Echo, Reply
from shardstep.cluster.serve.common.gateway import Caller, Gateway
from shardstep.cluster.serve.http.errors import error_body

T = TypeVar("T")

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Otherwise nginx holds the events back.
]
_BLOCK_BYTES = 1 << 18
_FEW_TOKENS = 16


class Answer:
    """The call's requests last only while its client stays connected. A long reply is written as the client reads."""

    def __init__(self, gateway: Gateway, caller: Caller, call: Call, num_bytes: int, send: Send) -> None:
        self._gateway, self._caller, self._call, self._num_bytes, self._send = gateway, caller, call, num_bytes, send
        self._call_id = uuid4().hex
        self._reply = Reply(call, gateway.model_name, gateway.tokenizer, self._call_id, int(time.time()))
        self._emitting = asyncio.Lock()

    async def run(self, receive: Receive) -> None:
        with naming_fields(self._call.field_names):
            await _run_together([self._answer(), _await_disconnect(receive)], asyncio.FIRST_COMPLETED)

    async def _answer(self) -> None:
        echoes: list[Echo] = [(prompt, []) for prompt in self._call.prompts]
        if self._call.needs_prompt_ids:
            echoes = await self._gateway.prepare(self._tokenize, self._caller, self._num_bytes)
        async with AsyncExitStack() as opened:
            handles = [await self._submit(number, ids or prompt, opened) for number, (prompt, ids) in enumerate(echoes)]
            if self._call.streams:
                return await self._stream(handles, echoes)
            usages = [await _await_usage(handle) for handle in handles]
        num_tokens = sum(usage.completion_tokens + self._call.echoes * usage.prompt_tokens for usage in usages)
        pieces = json_pieces(self._reply.whole((handle.result() for handle in handles), echoes))
        block = await self._encode(partial(_next_block, pieces), num_tokens)
        length = [(b"content-length", b"%d" % len(block))] if len(block) < _BLOCK_BYTES else []
        await self._start([(b"content-type", b"application/json"), *length])
        await self._send_blocks(block, pieces, num_tokens, is_last=True)

    def _tokenize(self) -> list[Echo]:
        echoes = [(prompt, self._gateway.tokenize(prompt)) for prompt in self._call.prompts]
        self._call.check_reply_size([len(token_ids) for _, token_ids in echoes], self._gateway.max_context)
        return echoes

    async def _submit(self, number: int, prompt: Any, opened: AsyncExitStack) -> Handle:
        call = self._call
        request_id = f"{self._call_id}-{number}" if number else self._call_id
        make = partial(check_request, prompt, call.sampling, request_id, call.priority, None, None)
        has_grammar = bool(call.sampling.json_schema or call.sampling.regex)
        return await opened.enter_async_context(self._gateway.submit(make, self._caller, self._num_bytes, has_grammar))

    async def _stream(self, handles: list[Handle], echoes: list[Echo]) -> None:
        await self._start(_EVENT_HEADERS)
        ending = b""
        try:
            for index in range(len(handles[0].buffer.logs) if self._call.is_chat else 0):
                await self._emit(partial(self._reply.role_event, index))
            await _run_together(map(self._relay, range(len(handles)), handles, echoes), asyncio.FIRST_EXCEPTION)
            if self._call.streams_usage:
                await self._emit(partial(self._reply.last_event, [await _await_usage(handle) for handle in handles]))
        except ShardstepError as error:
            ending = b"data: " + to_json(error_body(error)) + b"\n\n"
        await self._send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    async def _relay(self, number: int, handle: Handle, echo: Echo) -> None:
        try:
            await self._relay_choices(number, handle, echo)
        except ShardstepError:
            await self._emitting.acquire()  # The other prompts' tasks are cancelled next, which must not cut an event.
            raise

    async def _relay_choices(self, number: int, handle: Handle, echo: Echo) -> None:
        num_echoed, scored = len(echo[1]) if self._call.echoes else 0, None
        if self._call.sampling.prompt_logprobs is not None:
            # A prompt's logprobs come with the end of its request, and its echo needs them first.
            usage = await _await_usage(handle)
            scored = await self._encode(handle.result, num_echoed + usage.completion_tokens)
        prompt = await self._encode(partial(self._reply.share, echo, scored), num_echoed)

        async def emit(chunk: Choice) -> None:
            event = partial(self._reply.event, number * len(handle.buffer.logs) + chunk.index, chunk, prompt)
            await self._emit(event, len(chunk.token_ids) + (num_echoed if scored else 0))

        if scored:
            for choice in scored.choices:
                await emit(choice)
            return
        async for chunk in handle:
            if chunk.finish_reason in ("error", "cancelled"):
                await _await_usage(handle)
            if chunk.text or chunk.finish_reason or chunk.logprobs:
                await emit(chunk)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _emit(self, make_event: Callable[[], object], num_tokens: int = 0) -> None:
        pieces = _event_pieces(make_event)
        async with self._emitting:  # The events of several prompts share one body.
            await self._send_blocks(await self._encode(partial(_next_block, pieces), num_tokens), pieces, num_tokens)

    async def _send_blocks(self, block: bytes, rest: Iterator[bytes], num_tokens: int, is_last: bool = False) -> None:
        while len(block) >= _BLOCK_BYTES:
            await self._send({"type": "http.response.body", "body": block, "more_body": True})
            block = await self._encode(partial(_next_block, rest), num_tokens)
        await self._send({"type": "http.response.body", "body": block, "more_body": not is_last})

    async def _encode(self, encode: Callable[[], T], num_tokens: int) -> T:
        """Encoding many logprobs, or a long echo, takes too long for the event loop."""
        if num_tokens <= _FEW_TOKENS or (self._call.sampling.logprobs is None and not self._call.echoes):
            return encode()
        return await self._gateway.encode_reply(encode, self._caller)


def _event_pieces(make_event: Callable[[], object]) -> Iterator[bytes]:
    yield b"data: "
    yield from json_pieces(make_event())
    yield b"\n\n"


def _next_block(pieces: Iterator[bytes]) -> bytes:
    """Only the last block is shorter than `_BLOCK_BYTES`."""
    block = bytearray()
    for piece in pieces:
        block += piece
        if len(block) >= _BLOCK_BYTES:
            break
    return bytes(block)


async def _await_usage(handle: Handle) -> Usage:
    """Waits without building the result. A failed or cancelled request raises: OpenAI has no finish reason for it."""
    ended = asyncio.Event()
    handle.buffer.when_done(from_any_thread(ended.set))
    await ended.wait()
    summary = handle.buffer.summary
    assert summary
    if summary.error or any(log.finish_reason == "cancelled" for log in handle.buffer.logs):
        error = summary.error or Error(Unavailable.code, "The server cancelled the request.")
        raise error_of(error.code, error.message)
    return summary.usage


async def _await_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _run_together(works: Iterable[Coroutine[Any, Any, None]], until: str) -> None:
    """`until` is as in `asyncio.wait`. The tasks that are left are cancelled, and have unwound when this ends."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
