"""The HTTP routes. A new one is a line in `make_app`, with a function that reads its body."""

import json
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar
from uuid import uuid4

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from shardstep.cluster.api.errors import InvalidRequest, brief, describe
from shardstep.cluster.api.results import HEALTHY_STATES
from shardstep.cluster.openai.bodies import CHAT, COMPLETIONS
from shardstep.cluster.openai.calls import Call, read_call
from shardstep.cluster.openai.fields import Json, naming_fields, read_object
from shardstep.cluster.openai.replies import Reply
from shardstep.cluster.openai.reply_format import MakeReply, ReplyHead
from shardstep.cluster.openai.tokenizing import DETOKENIZE, TOKENIZE, answer_detokenize, answer_tokenize
from shardstep.cluster.serve.common.gateway import Caller, Gateway
from shardstep.cluster.serve.http.admin import admin_routes
from shardstep.cluster.serve.http.answer import Answer, ReceivedCall
from shardstep.cluster.serve.http.body import read_body
from shardstep.cluster.serve.http.errors import EXCEPTION_HANDLERS, UnknownModel, json_response
from shardstep.cluster.translations.messages.request import COUNT_TOKENS, MESSAGES, read_messages
from shardstep.cluster.translations.responses.request import RESPONSES, read_responses
from shardstep.engine.core.sampling import Sampling

T = TypeVar("T")
ReadCall = Callable[[Json], tuple[Call, MakeReply]]


def make_app(gateway: Gateway) -> Starlette:
    handlers = _Handlers(gateway)
    text = gateway.tokenize, gateway.tokenizer, gateway.max_context
    posts: dict[str, Callable[[Request], object]] = {
        COMPLETIONS: partial(handlers.generate, partial(_read_openai, COMPLETIONS)),
        CHAT: partial(handlers.generate, partial(_read_openai, CHAT)),
        RESPONSES: partial(handlers.generate, read_responses),
        MESSAGES: partial(handlers.generate, read_messages),
        COUNT_TOKENS: partial(handlers.compute, handlers.count_tokens),
        TOKENIZE: partial(handlers.compute, partial(answer_tokenize, *text)),
        DETOKENIZE: partial(handlers.compute, partial(answer_detokenize, *text)),
    }
    routes = [
        *(Route(path, handler, methods=["POST"]) for path, handler in posts.items()),
        Route("/v1/models", handlers.models),
        Route("/v1/models/{name:path}", handlers.models),
        Route("/health", handlers.health),
        Route("/metrics", handlers.metrics),
        *admin_routes(gateway),
    ]
    return Starlette(routes=routes, exception_handlers=EXCEPTION_HANDLERS)


def _read_openai(url: str, body: Json) -> tuple[Call, MakeReply]:
    call = read_call(url, body, Sampling())
    return call, partial(Reply, call)


class _Handlers:
    """A handler that needs an API key begins with `_authenticate`. It refuses a call by raising our errors."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self._created = gateway, int(time.time())

    async def generate(self, read: ReadCall, request: Request) -> ASGIApp:
        caller = self._authenticate(request)

        async def respond(scope: Scope, receive: Receive, send: Send) -> None:
            with self._gateway.holding(request.state.carrying_call(caller.owner)):
                received = await self._receive(request, caller, partial(self._read_call, read))
                await Answer(self._gateway, caller, received, scope["path"], send).run(receive)

        return respond

    async def compute(self, answer: Callable[[Json], Json], request: Request) -> Response:
        """For a route that needs no rank."""
        caller = self._authenticate(request)
        with self._gateway.holding(request.state.carrying_call(caller.owner)):
            return await self._receive(request, caller, lambda body, _: json_response(answer(body)))

    def count_tokens(self, body: Json) -> Json:
        call, _ = read_messages(body)
        with naming_fields(call.field_names):
            return {"input_tokens": len(self._gateway.tokenize(call.prompts[0]))}

    async def models(self, request: Request) -> Response:
        def describe_model(name: str) -> Json:
            own = {"created": self._created, "owned_by": "shardstep", "max_model_len": self._gateway.max_context}
            parent = {"parent": self._gateway.served_names[0]} if name in self._gateway.adapters else {}
            return {"id": name, "object": "model", **own, **parent}

        self._authenticate(request)
        if name := request.path_params.get("name"):
            return json_response(describe_model(self._check_model(name)))
        names = *self._gateway.served_names, *self._gateway.adapters
        return json_response({"object": "list", "data": list(map(describe_model, names))})

    async def health(self, request: Request) -> Response:
        state = self._gateway.status().state
        return json_response({"state": state}, 200 if state in HEALTHY_STATES else 503)

    async def metrics(self, request: Request) -> Response:
        return Response(self._gateway.metrics.render(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _authenticate(self, request: Request) -> Caller:
        route = f"{request.method} {request.scope['path']}"
        return self._gateway.authenticate(route, request.headers, request.state.access)

    async def _receive(self, request: Request, caller: Caller, use: Callable[[Json, int], T]) -> T:
        """Reads the body within the caller's share. `use` gets its fields and its size, on a thread."""
        with self._gateway.receiving(caller) as hold:
            data = await read_body(request, hold)
        return await self._gateway.prepare(lambda: use(self._parse(data), len(data)), caller, len(data))

    def _parse(self, data: bytearray) -> Json:
        try:
            body = read_object(json.loads(data))
        except (ValueError, RecursionError) as error:
            raise InvalidRequest(f"The body is not JSON: {describe(error)}.") from None
        return body | {"model": self._check_model(body.get("model"))}

    def _read_call(self, read: ReadCall, body: Json, num_bytes: int) -> ReceivedCall:
        call, make_reply = read(body)
        if len(call.prompts) > (most := self._gateway.max_queue):
            raise InvalidRequest(f"The call has {len(call.prompts):,} prompts, and max_queue is {most:,}.", "prompt")
        if call.model not in self._gateway.accepted_names:
            call = replace(call, sampling=replace(call.sampling, adapter=call.model))
        head = ReplyHead(call.model, self._gateway.tokenizer, uuid4().hex, int(time.time()))
        return ReceivedCall(call, make_reply(head), head.key, num_bytes)

    def _check_model(self, name: object) -> str:
        """Returns the name that the reply gives."""
        served = *self._gateway.served_names, *self._gateway.adapters
        if name in (None, ""):
            return served[0]
        if not isinstance(name, str) or name not in (*served, *self._gateway.accepted_names):
            message = f"There is no model {brief(name, 200)} here. This server has {', '.join(map(repr, served))}."
            raise UnknownModel(message, "model")
        return name
