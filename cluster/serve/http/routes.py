"""The routes."""

import asyncio
import json
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from shardstep.cluster.api.checks import MAX_REQUEST_BYTES
from shardstep.cluster.api.errors import InvalidRequest, ShardstepError, brief, describe
from shardstep.cluster.api.sampling import Sampling
from shardstep.cluster.openai.calls import CHAT, COMPLETIONS, Call, read_call
from shardstep.cluster.serve.common.gateway import UPLOAD_SECONDS, Caller, Gateway
from shardstep.cluster.serve.http.answer import Answer
from shardstep.cluster.serve.http.errors import TooLarge, TooSlow, UnknownModel, error_response, json_response

_UPLOAD_STEP_BYTES = 1 << 16
_WHOLE_UPLOAD_SECONDS = 120


def make_app(gateway: Gateway) -> Starlette:
    routes = _Routes(gateway)
    return Starlette(
        routes=[
            *(Route(url, partial(routes.complete, url), methods=["POST"]) for url in (COMPLETIONS, CHAT)),
            Route("/v1/models", routes.models),
            Route("/v1/models/{name:path}", routes.models),
            Route("/health", routes.health),
            Route("/metrics", routes.metrics),
        ],
        exception_handlers=dict.fromkeys((ShardstepError, HTTPException, ClientDisconnect, Exception), _explain),
    )


class _Routes:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._model = gateway.pool.model_name
        self._created = int(time.time())

    async def complete(self, url: str, request: Request) -> ASGIApp:
        return partial(self._answer, url, request, self._gateway.identify(f"POST {url}", request.headers))

    async def models(self, request: Request) -> Response:
        self._gateway.identify("GET /v1/models", request.headers)
        self._check_model(name := request.path_params.get("name"))
        model = {"id": self._model, "object": "model", "created": self._created, "owned_by": "shardstep"}
        return json_response(model if name else {"object": "list", "data": [model]})

    async def health(self, request: Request) -> Response:
        state = self._gateway.pool.status().state
        return json_response({"state": state}, 200 if state == "serving" else 503)

    async def metrics(self, request: Request) -> Response:
        return Response(self._gateway.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _answer(self, url: str, request: Request, caller: Caller, _: Scope, receive: Receive, send: Send) -> None:
        with self._gateway.admitting(request.state.carrying_call(caller.owner)):
            call, num_bytes = await self._receive_call(url, request, caller)
            await Answer(self._gateway, caller, call, num_bytes, send).give(receive)

    async def _receive_call(self, url: str, request: Request, caller: Caller) -> tuple[Call, int]:
        with self._gateway.holding(caller) as hold:
            body = await _read_body(request, hold)
        return await self._gateway.prepare(partial(self._read_call, url, body), caller, len(body)), len(body)

    def _read_call(self, url: str, body: bytearray) -> Call:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"The body is not JSON: {describe(error)}.") from None
        call = read_call(url, fields, Sampling())
        self._check_model(call.model)
        if len(call.prompts) > (most := self._gateway.pool.options.max_queue):
            raise InvalidRequest(f"The call has {len(call.prompts):,} prompts, and max_queue is {most:,}.", "prompt")
        return call

    def _check_model(self, name: Any) -> None:
        if name not in (None, "", self._model):
            raise UnknownModel(f"There is no model {brief(name, 200)} here. This server has {self._model!r}.", "model")


async def _read_body(request: Request, hold: Callable[[int], None]) -> bytearray:
    _check_size(int(request.headers.get("content-length", 0)))
    body, num_counted, clock = bytearray(), 0, asyncio.get_running_loop().time
    latest = clock() + _WHOLE_UPLOAD_SECONDS
    try:
        async with asyncio.timeout(UPLOAD_SECONDS) as limit:
            async for piece in request.stream():
                _check_size(len(body) + len(piece))
                hold(len(body) + len(piece))
                body.extend(piece)
                if len(body) >= num_counted + _UPLOAD_STEP_BYTES:
                    num_counted = len(body)
                    limit.reschedule(min(clock() + UPLOAD_SECONDS, latest))
    except TimeoutError:
        raise TooSlow(
            f"The body is arriving too slowly: {len(body):,} bytes have come. Each {_UPLOAD_STEP_BYTES:,} bytes must "
            f"come within {UPLOAD_SECONDS:g} s, and all within {_WHOLE_UPLOAD_SECONDS} s."
        ) from None
    return body


def _check_size(num_bytes: int) -> None:
    if num_bytes > MAX_REQUEST_BYTES:
        raise TooLarge(f"The body is over the limit of {MAX_REQUEST_BYTES:,} bytes.")


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}."
        response = error_response(InvalidRequest(message), error.status_code)
        response.headers.update(error.headers or {})
        return response
    return error_response(error if isinstance(error, ShardstepError) else ShardstepError("The server has a fault."))
