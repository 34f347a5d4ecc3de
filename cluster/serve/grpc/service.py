"""The Generation service. A new method is an rpc in the .proto, a line in `handlers` and a method below."""

import asyncio
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from shardstep.cluster.api.change import Change, ChangeKind
from shardstep.cluster.api.errors import InvalidRequest, ShardstepError, Unavailable, error_of
from shardstep.cluster.api.following import follow
from shardstep.cluster.api.results import Chunk
from shardstep.cluster.serve.common.access_log import REQUEST_ID_HEADER, AccessRecord
from shardstep.cluster.serve.common.connection_limits import STALLED_READER_SECONDS, UPLOAD_SECONDS
from shardstep.cluster.serve.common.gateway import Caller, Gateway
from shardstep.cluster.serve.grpc.connections import GrpcConnections
from shardstep.cluster.transport import convert
from shardstep.cluster.transport.statuses import status_of
from shardstep.proto.v1 import generation_pb2 as pb

if TYPE_CHECKING:
    Context = grpc.aio.ServicerContext[Any, Any]

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Generation"].full_name
_FEW_LOGPROBS = 256  # The logprobs of more tokens take too long for the event loop.
_MAX_CHUNK_INTERVAL = 3600
_MAX_STATUS_CHARACTERS = 600  # A status travels in headers, which clients cap at 8 KB after percent-encoding.


class GenerationService:
    def __init__(self, gateway: Gateway, connections: GrpcConnections) -> None:
        self._gateway, self._connections = gateway, connections

    def handlers(self) -> "dict[str, grpc.RpcMethodHandler[Any, Any]]":
        """Each handler takes a stream, so that its one message is read after the key check and within a time limit."""
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        return {
            name: kind(partial(self._handle, name, request_type, method), None, lambda reply: reply.SerializeToString())
            for name, kind, request_type, method in (
                ("Generate", stream, pb.GenerateRequest, self._generate),
                ("Cancel", unary, pb.CancelRequest, self._cancel),
                ("Release", unary, pb.ReleaseRequest, self._release),
                ("Tokenize", unary, pb.TokenizeRequest, self._tokenize),
                ("GetStatus", unary, pb.StatusRequest, self._get_status),
                *(
                    (name, unary, pb.ChangeRequest, partial(self._change, change))
                    for change, name in convert.CHANGE_METHODS.items()
                ),
            )
        }

    async def _handle(self, name: str, request_type: Any, method: Any, _: object, context: "Context") -> Any:
        """Checks the key, turns our errors into statuses, and writes the access log."""
        metadata: Any = context.invocation_metadata() or ()
        route, headers = f"{SERVICE_NAME}/{name}", dict(metadata)
        host = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")  # From ipv4:HOST:PORT.
        access = AccessRecord(f"gRPC {name}", host, headers.get(REQUEST_ID_HEADER))
        context.set_trailing_metadata(own_id := ((REQUEST_ID_HEADER, access.request_id),))
        code = grpc.StatusCode.UNKNOWN
        try:
            caller = self._gateway.authenticate(route, headers, access, request_type is pb.ChangeRequest)
            with self._gateway.holding(self._connections.carrying_call(context.peer(), caller.owner)):
                reply = await method(request_type.FromString(await _read_message(context)), caller, context)
            code = grpc.StatusCode.OK
            return reply
        except DecodeError:
            code, message = grpc.StatusCode.INVALID_ARGUMENT, f"The message is no valid {request_type.__name__}."
        except ShardstepError as error:
            (code, trailers), message, access.error = status_of(error), str(error), error.code
            context.set_trailing_metadata((*trailers, *own_id))
        except TimeoutError:
            code, message = grpc.StatusCode.CANCELLED, "The client stopped reading."
        except asyncio.CancelledError:
            code = grpc.StatusCode.CANCELLED
            raise
        finally:
            access.write(code.name, is_routine=name == "GetStatus" and code == grpc.StatusCode.OK)
        await context.abort(code, message[:_MAX_STATUS_CHARACTERS])

    async def _generate(self, request: pb.GenerateRequest, caller: Caller, context: "Context") -> None:
        if not 0 <= request.chunk_interval <= _MAX_CHUNK_INTERVAL:
            raise InvalidRequest(
                f"chunk_interval must be a number from 0 to {_MAX_CHUNK_INTERVAL}, not {request.chunk_interval:g}.",
                "chunk_interval",
            )
        has_grammar = bool(request.sampling.json_schema or request.sampling.regex or request.chat.tools)
        make = partial(convert.request_from_proto, request)
        async with self._gateway.submit(make, caller, request.ByteSize(), has_grammar) as handle:
            num_choices = convert.CHOICES_HEADER, str(len(handle.buffer.logs))
            await context.send_initial_metadata((num_choices, (REQUEST_ID_HEADER, caller.access.request_id)))
            async with _timed_writes(context) as write:
                async for chunk in follow(handle.buffer, request.chunk_interval):
                    await write(await self._encode(chunk, caller))
            if chunk.error:
                raise error_of(chunk.error.code, chunk.error.message)

    async def _encode(self, chunk: Chunk, caller: Caller) -> pb.Chunk:
        if len(chunk.top_logprobs or ()) + len(chunk.prompt_top_logprobs or ()) <= _FEW_LOGPROBS:
            return convert.chunk_to_proto(chunk)
        return await self._gateway.encode_reply(partial(convert.chunk_to_proto, chunk), caller)

    async def _cancel(self, request: pb.CancelRequest, caller: Caller, _: "Context") -> pb.CancelReply:
        self._gateway.cancel(request.request_id, caller)
        return pb.CancelReply()

    async def _release(self, request: pb.ReleaseRequest, caller: Caller, _: "Context") -> pb.ReleaseReply:
        self._gateway.release(request.request_id, caller)
        return pb.ReleaseReply()

    async def _tokenize(self, request: pb.TokenizeRequest, caller: Caller, _: "Context") -> pb.Tokens:
        def tokenize() -> pb.Tokens:
            return pb.Tokens(ids=self._gateway.tokenize(convert.prompt_from_proto(request)))

        return await self._gateway.prepare(tokenize, caller, request.ByteSize())

    async def _change(self, kind: ChangeKind, request: pb.ChangeRequest, *_: object) -> pb.ChangeReply:
        version = await self._gateway.change(Change(kind, not request.cancel_open, request.folder, request.name))
        return pb.ChangeReply(weights_version=version)

    async def _get_status(self, *_: object) -> pb.Status:
        return pb.Status(**asdict(self._gateway.status()))


async def _read_message(context: "Context") -> bytes:
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            data = await context.read()
    except TimeoutError:
        raise Unavailable(f"The request's message did not arrive within {UPLOAD_SECONDS:g} s.") from None
    if not isinstance(data, bytes):
        raise InvalidRequest("The call has no message.")
    return data


@asynccontextmanager
async def _timed_writes(context: "Context") -> AsyncIterator[Callable[[pb.Chunk], Awaitable[None]]]:
    """Raises TimeoutError if a write stalls. One timer watches them all, since a timer each would slow every token."""
    loop, began = asyncio.get_running_loop(), math.inf
    timer: asyncio.TimerHandle

    async def write(message: pb.Chunk) -> None:
        nonlocal began
        began = loop.time()
        await context.write(message)
        began = math.inf

    def check() -> None:
        nonlocal timer
        if (due := min(began, loop.time()) + STALLED_READER_SECONDS) <= loop.time():
            limit.reschedule(due)
        else:
            timer = loop.call_at(due, check)

    async with asyncio.timeout(None) as limit:
        timer = loop.call_later(STALLED_READER_SECONDS, check)
        try:
            yield write
        finally:
            timer.cancel()
