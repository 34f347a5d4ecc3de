"""The answer to one call of any API, whole or as server-sent events."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from starlette.types import Receive, Send

from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.checks import Request, check_request
from shardstep.cluster.api.errors import ContextExceeded, ShardstepError, Unavailable, error_of
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.results import Choice, Error, Usage
from shardstep.cluster.api.waking import from_any_thread
from shardstep.cluster.openai.calls import Call
from shardstep.cluster.openai.encoding import json_pieces
from shardstep.cluster.openai.fields import Json, naming_fields
from shardstep.cluster.openai.logprobs import SharedPrompt
from shardstep.cluster.openai.reply_format import Echo, ReplyFormat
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
_KEEP_ALIVE_SECONDS = 15.0  # Agents give up on a stream that is silent for long, as in a slow prefill.


class ReceivedCall(NamedTuple):
    call: Call
    reply: ReplyFormat
    key: str
    """The id of the call's first request."""
    num_bytes: int


class Answer:
    """The call's requests last only while its client stays connected. A long reply is written as the client reads."""

    def __init__(self, gateway: Gateway, caller: Caller, received: ReceivedCall, path: str, send: Send) -> None:
        self._gateway, self._caller, self._path, self._send = gateway, caller, path, send
        self._call, self._reply, self._key, self._num_bytes = received
        self._emitting = asyncio.Lock()
        self._is_silent = True

    async def run(self, receive: Receive) -> None:
        await _run_together([self._answer(), _await_disconnect(receive)], asyncio.FIRST_COMPLETED)

    async def _answer(self) -> None:
        async with AsyncExitStack() as opened:
            try:
                handles, echoes = await self._submit_all(opened)
            except ContextExceeded as error:
                if not (self._call.streams and self._reply.streams_context_errors):
                    raise
                await self._begin_stream(self._reply.begin([], []))
                return await self._end_stream(self._fail(error))
            first_events = self._reply.begin([handle.buffer for handle in handles], echoes)
            if self._call.streams:
                await self._begin_stream(first_events)
                return await self._stream(handles, echoes)
            usages = [await _await_usage(handle) for handle in handles]
        num_tokens = sum(
            usage.completion_tokens + self._call.needs_prompt_ids * usage.prompt_tokens for usage in usages
        )
        pieces = json_pieces(self._reply.whole((handle.result() for handle in handles), echoes))
        block = await self._encode(partial(_next_block, pieces), num_tokens)
        length = [(b"content-length", b"%d" % len(block))] if len(block) < _BLOCK_BYTES else []
        await self._start([(b"content-type", b"application/json"), *length])
        await self._send_blocks(block, pieces, num_tokens, is_last=True)

    async def _submit_all(self, opened: AsyncExitStack) -> tuple[list[Handle], list[Echo]]:
        echoes: list[Echo] = [(prompt, []) for prompt in self._call.prompts]
        with naming_fields(self._call.field_names):
            if self._call.needs_prompt_ids:
                echoes = await self._gateway.prepare(self._tokenize, self._caller, self._num_bytes)
            return [await self._submit(number, echo, opened) for number, echo in enumerate(echoes)], echoes

    def _tokenize(self) -> list[Echo]:
        echoes = [(prompt, self._gateway.tokenize(prompt)) for prompt in self._call.prompts]
        self._call.check_reply_size([len(token_ids) for _, token_ids in echoes], self._gateway.max_context)
        return echoes

    async def _submit(self, number: int, echo: Echo, opened: AsyncExitStack) -> Handle:
        call, (prompt, token_ids) = self._call, echo
        request_id, is_chat = f"{self._key}-{number}" if number else self._key, isinstance(prompt, Chat)

        def make() -> Request:
            given = prompt if is_chat else token_ids or prompt  # Only a chat's reply is parsed.
            request = check_request(given, call.sampling, request_id, call.priority, None, None)
            return replace(request, clips_max_tokens=call.clips_max_tokens)

        has_grammar = bool(call.sampling.json_schema or call.sampling.regex or (is_chat and prompt.tools))
        return await opened.enter_async_context(self._gateway.submit(make, self._caller, self._num_bytes, has_grammar))

    async def _begin_stream(self, events: list[Json]) -> None:
        await self._start(_EVENT_HEADERS)
        await self._emit(lambda: events)

    async def _stream(self, handles: list[Handle], echoes: list[Echo]) -> None:
        relays = map(self._relay, range(len(handles)), handles, echoes)
        keeping_alive = asyncio.create_task(self._keep_alive())
        try:
            await _run_together(relays, asyncio.FIRST_EXCEPTION)
            last_events = self._reply.end([await _await_usage(handle) for handle in handles])
        except ShardstepError as error:
            last_events = self._fail(error)
        finally:
            keeping_alive.cancel()
        await self._end_stream(last_events)

    async def _keep_alive(self) -> None:
        while True:
            self._is_silent = True
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            if self._is_silent and not self._emitting.locked():
                await self._emit(self._reply.keep_alive)

    def _fail(self, error: ShardstepError) -> list[Json]:
        self._caller.access.error = error.code
        return self._reply.fail(error_body(error, self._path))

    async def _end_stream(self, events: list[Json]) -> None:
        body = b"".join(_event_pieces(lambda: events)) + self._reply.stream_end
        await self._send({"type": "http.response.body", "body": body})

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
        prompt = await self._encode(
            partial(SharedPrompt, self._gateway.tokenizer, *echo, self._call.echoes, scored), num_echoed
        )

        async def emit(chunk: Choice) -> None:
            events = partial(self._reply.events, number * len(handle.buffer.logs) + chunk.index, chunk, prompt)
            await self._emit(events, len(chunk.token_ids) + (num_echoed if scored else 0))

        if scored:
            for choice in scored.choices:
                await emit(choice)
            return
        async for chunk in handle:
            if chunk.finish_reason in ("error", "cancelled"):
                await _await_usage(handle)
            await emit(chunk)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _emit(self, make_events: Callable[[], list[Json]], num_tokens: int = 0) -> None:
        pieces = _event_pieces(make_events)
        async with self._emitting:  # The events of several prompts share one body.
            if block := await self._encode(partial(_next_block, pieces), num_tokens):
                self._is_silent = False
                await self._send_blocks(block, pieces, num_tokens)

    async def _send_blocks(self, block: bytes, rest: Iterator[bytes], num_tokens: int, is_last: bool = False) -> None:
        while len(block) >= _BLOCK_BYTES:
            await self._send({"type": "http.response.body", "body": block, "more_body": True})
            block = await self._encode(partial(_next_block, rest), num_tokens)
        await self._send({"type": "http.response.body", "body": block, "more_body": not is_last})

    async def _encode(self, encode: Callable[[], T], num_tokens: int) -> T:
        """Encoding many logprobs, or a long echo, takes too long for the event loop."""
        if num_tokens <= _FEW_TOKENS or (self._call.sampling.logprobs is None and not self._call.needs_prompt_ids):
            return encode()
        return await self._gateway.encode_reply(encode, self._caller)


def _event_pieces(make_events: Callable[[], list[Json]]) -> Iterator[bytes]:
    """An event that has a type is also named by it, since the anthropic package reads only named events."""
    for event in make_events():
        yield f"event: {event['type']}\ndata: ".encode() if "type" in event else b"data: "
        yield from json_pieces(event)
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
