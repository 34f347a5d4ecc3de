"""The Generation service."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import grpc

from shardstep.cluster.api.errors import ShardstepError, error_of
from shardstep.cluster.rpc import convert
from shardstep.cluster.serving.gateway import Caller, Gateway, deliver
from shardstep.proto.v1 import generation_pb2 as pb

if TYPE_CHECKING:
    Context = grpc.aio.ServicerContext[Any, Any]

SERVICE_NAME = pb.DESCRIPTOR.services_by_name["Generation"].full_name
_MAX_STATUS_CHARACTERS = 600  # A status travels in headers, which clients cap at 8 KB after percent-encoding.


class GenerationService:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._pool = gateway.pool

    async def Generate(self, request: pb.GenerateRequest, context: "Context") -> None:
        make, has_grammar = (
            partial(convert.request_from_proto, request),
            request.sampling.json_schema or request.sampling.regex,
        )
        async with (
            self._answering("Generate", context) as caller,
            self._gateway.open(make, caller, request.ByteSize(), bool(has_grammar)) as handle,
        ):
            await context.send_initial_metadata(((convert.CHOICES_HEADER, str(handle._num_choices)),))
            async for chunk in handle:
                await deliver(context.write(convert.chunk_to_proto(chunk)))
            if chunk.error:
                raise error_of(chunk.error.code, chunk.error.message)

    async def Cancel(self, request: pb.CancelRequest, context: "Context") -> pb.CancelReply:
        async with self._answering("Cancel", context) as caller:
            self._gateway.cancel(request.request_id, caller)
        return pb.CancelReply()

    async def Release(self, request: pb.ReleaseRequest, context: "Context") -> pb.ReleaseReply:
        async with self._answering("Release", context) as caller:
            self._pool._release(request.request_id, caller.owner)
        return pb.ReleaseReply()

    async def Tokenize(self, request: pb.TokenizeRequest, context: "Context") -> pb.Tokens:
        def tokenize() -> pb.Tokens:
            return pb.Tokens(ids=self._pool._tokenize(convert.prompt_from_proto(request)))

        async with self._answering("Tokenize", context):
            with self._gateway.arriving(size := request.ByteSize()):
                return await self._gateway.work(tokenize, size)

    async def GetStatus(self, request: pb.StatusRequest, context: "Context") -> pb.Status:
        async with self._answering("GetStatus", context):
            return convert.status_to_proto(self._pool.status())

    @asynccontextmanager
    async def _answering(self, method: str, context: "Context") -> AsyncIterator[Caller]:
        """Checks the key, and turns our errors into statuses."""
        metadata: Any = context.invocation_metadata() or ()
        try:
            yield self._gateway.identify(f"{SERVICE_NAME}/{method}", dict(metadata))
            return
        except ShardstepError as error:
            code, message = convert.STATUS_CODES.get(type(error), grpc.StatusCode.INTERNAL), str(error)
        except TimeoutError:
            code, message = grpc.StatusCode.CANCELLED, "The client stopped reading."
        await context.abort(code, message[:_MAX_STATUS_CHARACTERS])
