"""The HTTP routes. A new one is a line in `make_app` and a method of `_Handlers`."""

import json
import time
from functools import partial

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from shardstep.cluster.api.errors import InvalidRequest, brief, describe
from shardstep.cluster.openai.calls import CHAT, COMPLETIONS, Call, read_call
from shardstep.cluster.serve.common.gateway import Caller, Gateway
from shardstep.cluster.serve.http.answer import Answer
from shardstep.cluster.serve.http.body import read_body
from shardstep.cluster.serve.http.errors import EXCEPTION_HANDLERS, UnknownModel, json_response
from shardstep.engine.core.sampling import Sampling


def make_app(gateway: Gateway) -> Starlette:
    handlers = _Handlers(gateway)
    routes = [
        Route(COMPLETIONS, partial(handlers.complete, COMPLETIONS), methods=["POST"]),
        Route(CHAT, partial(handlers.complete, CHAT), methods=["POST"]),
        Route("/v1/models", handlers.models),
        Route("/v1/models/{name:path}", handlers.models),
        Route("/health", handlers.health),
        Route("/metrics", handlers.metrics),
    ]
    return Starlette(routes=routes, exception_handlers=EXCEPTION_HANDLERS)


class _Handlers:
    """A handler that needs an API key begins with `Gateway.authenticate`. It refuses a call by raising our errors."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._model, self._created = gateway, gateway.model_name, int(time.time())

    async def complete(self, url: str, request: Request) -> ASGIApp:
        caller = self._gateway.authenticate(f"POST {url}", request.headers, request.state.access)

        async def respond(_: Scope, receive: Receive, send: Send) -> None:
            with self._gateway.holding(request.state.carrying_call(caller.owner)):
                call, num_bytes = await self._receive_call(url, request, caller)
                await Answer(self._gateway, caller, call, num_bytes, send).run(receive)

        return respond

    async def models(self, request: Request) -> Response:
        self._gateway.authenticate("GET /v1/models", request.headers, request.state.access)
        self._check_model(name := request.path_params.get("name"))
        model = {"id": self._model, "object": "model", "created": self._created, "owned_by": "shardstep"}
        return json_response(model if name else {"object": "list", "data": [model]})

    async def health(self, request: Request) -> Response:
        state = self._gateway.status().state
        return json_response({"state": state}, 200 if state == "serving" else 503)

    async def metrics(self, request: Request) -> Response:
        return Response(self._gateway.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    async def _receive_call(self, url: str, request: Request, caller: Caller) -> tuple[Call, int]:
        with self._gateway.receiving(caller) as hold:
            body = await read_body(request, hold)
        return await self._gateway.prepare(partial(self._parse_call, url, body), caller, len(body)), len(body)

    def _parse_call(self, url: str, body: bytearray) -> Call:
        try:
            fields = json.loads(body)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"The body is not JSON: {describe(error)}.") from None
        call = read_call(url, fields, Sampling())
        self._check_model(call.model)
        if len(call.prompts) > (most := self._gateway.max_queue):
            raise InvalidRequest(f"The call has {len(call.prompts):,} prompts, and max_queue is {most:,}.", "prompt")
        return call

    def _check_model(self, name: object) -> None:
        if name not in (None, "", self._model):
            raise UnknownModel(f"There is no model {brief(name, 200)} here. This server has {self._model!r}.", "model")
