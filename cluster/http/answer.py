"""The answer to one OpenAI call, whole or as server-sent events."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any
from uuid import uuid4

from starlette.types import Receive, Scope, Send

from shardstep.cluster.api.checks import check_request
from shardstep.cluster.api.errors import ShardstepError, Unavailable, error_of
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.api.results import Choice, Error, Result
from shardstep.cluster.http.errors import error_body, json_response
from shardstep.cluster.openai.calls import Call
from shardstep.cluster.openai.replies import Echo, Reply, to_json
from shardstep.cluster.serving.gateway import Caller, Gateway

_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Else nginx holds the events back.
]
_BYTES_A_LOGPROB = 64
_FEW_TOKENS = 16


class Answer:
    """An ASGI response. The call's requests last only while its client stays connected."""

    def __init__(self, gateway: Gateway, caller: Caller, call: Call, num_bytes: int) -> None:
        self._gateway, self._caller, self._call, self._num_bytes = gateway, caller, call, num_bytes
        self._key = uuid4().hex
        self._reply = Reply(call, gateway.pool._model_name, gateway.pool._tokenizer, self._key, int(time.time()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        await _run([self._answer(scope, receive), _await_disconnect(receive)], asyncio.FIRST_COMPLETED)

    async def _answer(self, scope: Scope, receive: Receive) -> None:
        async with AsyncExitStack() as opened:
            handles = [await self._open(number, opened) for number in range(len(self._call.prompts))]
            echoes = [await self._echo(prompt) for prompt in self._call.prompts]
            if self._call.streams:
                return await self._stream(handles, echoes)
            results = [await _finish(handle) for handle in handles]
        num_tokens = sum(each.usage.completion_tokens + len(each.prompt_logprobs or ()) for each in results)
        response = await self._write(lambda: json_response(self._reply.whole(results, echoes)), num_tokens)
        await response(scope, receive, self._send)

    async def _open(self, number: int, opened: AsyncExitStack) -> Handle:
        call = self._call
        request_id = f"{self._key}-{number}" if number else self._key
        make = partial(check_request, call.prompts[number], call.sampling, request_id, call.priority, None, None)
        has_grammar = bool(call.sampling.json_schema or call.sampling.regex)
        return await opened.enter_async_context(self._gateway.open(make, self._caller, self._num_bytes, has_grammar))

    async def _echo(self, prompt: Any) -> Echo:
        tokenize = partial(self._gateway.pool._tokenize, prompt)
        return prompt, await self._gateway.work(tokenize, self._num_bytes) if self._call.echoes else []

    async def _stream(self, handles: list[Handle], echoes: list[Echo]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            await _run(map(self._relay, range(len(handles)), handles, echoes), asyncio.FIRST_EXCEPTION)
            if self._call.streams_usage:
                await self._emit(to_json(self._reply.last_event([handle.result().usage for handle in handles])))
        except ShardstepError as error:
            await self._emit(to_json(error_body(error)))
        await self._emit(b"[DONE]", is_last=True)

    async def _relay(self, number: int, handle: Handle, echo: Echo) -> None:
        # A prompt's logprobs come with the end of its request, and its echo needs them first.
        scored = None if self._call.sampling.prompt_logprobs is None else await _finish(handle)

        def write(chunk: Choice) -> bytes:
            return to_json(self._reply.event(number * handle._num_choices + chunk.index, chunk, echo, scored))

        async for chunk in handle:
            if chunk.finish_reason in ("error", "cancelled"):
                await _finish(handle)
            if chunk.text or chunk.finish_reason or chunk.logprobs:
                await self._emit(await self._write(partial(write, chunk), len(chunk.token_ids) + len(echo[1])))

    async def _write(self, write: Callable[[], Any], num_tokens: int) -> Any:
        """Spelling out many logprobs takes too long for the event loop."""
        num_alternatives = self._call.sampling.logprobs
        if num_alternatives is None or num_tokens <= _FEW_TOKENS:
            return write()
        return await self._gateway.work(write, num_tokens * (num_alternatives + 1) * _BYTES_A_LOGPROB)

    async def _emit(self, data: bytes, is_last: bool = False) -> None:
        message = {"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": not is_last}
        await self._send(message)


async def _finish(handle: Handle) -> Result:
    """OpenAI has no finish reason for an answer that was cut short."""
    result = await handle
    if result.error or any(choice.finish_reason == "cancelled" for choice in result.choices):
        error = result.error or Error(Unavailable.code, "The server cancelled the request.")
        raise error_of(error.code, error.message)
    return result


async def _await_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def _run(works: Iterable[Coroutine[Any, Any, None]], until: str) -> None:
    """Side by side. Those that are left are cancelled, and have unwound when this returns or raises."""
    tasks = [asyncio.create_task(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
