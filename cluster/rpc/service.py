"""The Generation service, over a pool."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Any

import grpc

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.api.handle import Handle
from shardstep.cluster.rpc import convert
from shardstep.proto.v1 import generation_pb2 as pb

if TYPE_CHECKING:
    from shardstep.cluster.pool import Pool

    Context = grpc.aio.ServicerContext[Any, Any]


class GenerationService:
    """Tokenising happens on other threads, so that a long prompt delays no stream."""

    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._handles: dict[str, Handle] = {}

    async def Generate(self, request: pb.GenerateRequest, context: "Context") -> None:
        submission = asyncio.get_running_loop().run_in_executor(None, self._submit, request)
        try:
            async with _reporting_errors(context):
                handle = await asyncio.shield(submission)
            self._handles[handle.request_id] = handle
            await context.send_initial_metadata(((convert.CHOICES_HEADER, str(handle._num_choices)),))
            async for chunk in handle:
                await context.write(convert.chunk_to_proto(chunk))
        finally:
            # The call may be cancelled while its prompt is still being tokenised.
            submission.add_done_callback(self._forget)
        if chunk.error:
            codes = {kind.code: code for kind, code in convert.STATUS_CODES.items()}
            await context.abort(codes.get(chunk.error.code, grpc.StatusCode.INTERNAL), _short(chunk.error.message))

    async def Cancel(self, request: pb.CancelRequest, context: "Context") -> pb.CancelReply:
        if handle := self._handles.get(request.request_id):
            handle.cancel()
        return pb.CancelReply()

    async def Release(self, request: pb.ReleaseRequest, context: "Context") -> pb.ReleaseReply:
        self._pool.release(request.request_id)
        return pb.ReleaseReply()

    async def Tokenize(self, request: pb.TokenizeRequest, context: "Context") -> pb.Tokens:
        async with _reporting_errors(context):
            return pb.Tokens(ids=await asyncio.to_thread(self._pool._tokenize, convert.prompt_from_proto(request)))

    async def GetStatus(self, request: pb.StatusRequest, context: "Context") -> pb.Status:
        return convert.status_to_proto(self._pool.status())

    def _submit(self, request: pb.GenerateRequest) -> Handle:
        return self._pool.submit(
            convert.prompt_from_proto(request),
            convert.sampling_from_proto(request.sampling),
            request_id=request.request_id or None,
            priority=request.priority,
            timeout=request.timeout if request.HasField("timeout") else None,
            hold=request.hold if request.HasField("hold") else None,
        )

    def _forget(self, submission: "asyncio.Future[Handle]") -> None:
        if not submission.cancelled() and submission.exception() is None:
            handle = submission.result()
            handle.cancel()
            if self._handles.get(handle.request_id) is handle:
                del self._handles[handle.request_id]


@asynccontextmanager
async def _reporting_errors(context: "Context") -> AsyncIterator[None]:
    try:
        yield
    except ShardstepError as error:
        await context.abort(convert.STATUS_CODES.get(type(error), grpc.StatusCode.INTERNAL), _short(str(error)))


def _short(message: str) -> str:
    return message[:600]  # A status travels in headers, which clients cap at 8 KB after percent-encoding.
