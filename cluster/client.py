"""The client of `shardstep serve`, which has a pool's methods and calls them over gRPC."""

import os
import threading
import time
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, cast

import grpc

from shardstep.cluster.api.buffer import ResultBuffer
from shardstep.cluster.api.change import Change
from shardstep.cluster.api.checks import Prompt, Request, check_request
from shardstep.cluster.api.errors import InvalidRequest, ShardstepError, Unavailable
from shardstep.cluster.api.frontend import Frontend
from shardstep.cluster.api.handle import Handle, waitable
from shardstep.cluster.api.results import Error, FinishReason, Status, Summary, Usage, Worker
from shardstep.cluster.api.sizes import MAX_REQUEST_BYTES
from shardstep.cluster.transport import convert
from shardstep.cluster.transport.api_key import KEY_VARIABLE, check_key
from shardstep.cluster.transport.proxies import grpc_proxy_options
from shardstep.cluster.transport.statuses import error_from
from shardstep.cluster.transport.tls import File, Tls, read_pem
from shardstep.proto.v1 import generation_pb2 as pb
from shardstep.proto.v1.generation_pb2_grpc import GenerationStub

_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # Notice a server that has frozen or vanished.
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CALL_SECONDS = 30.0
_CANCEL_SECONDS = 2.0
_UNREAD_CHUNK_SECONDS = 1.0  # `generate` needs chunks only for what it keeps if the server is lost.


class Client(Frontend):
    """Talks to `shardstep serve` at `host:port`. Each open request has a thread that reads its stream.

    `api_key` defaults to SHARDSTEP_API_KEY. With `tls`, the server's certificate must come from a public authority, and
    with `tls_ca`, from the one in that PEM file. `tls_cert` and `tls_key` are the client's own, for mutual TLS.
    """

    _max_in_flight = 512

    def __init__(
        self,
        address: str,
        *,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: File | None = None,
        tls_cert: File | None = None,
        tls_key: File | None = None,
    ) -> None:
        self._address = address
        key = (os.environ.get(KEY_VARIABLE, "") if api_key is None else api_key).strip()
        self._metadata = (("authorization", f"Bearer {check_key(key, 'The API key')}"),) if key else ()
        options = (*_OPTIONS, *grpc_proxy_options(address))
        if tls or tls_ca or tls_cert or tls_key:
            files = Tls.checked(tls_cert, tls_key, tls_ca)
            credentials = grpc.ssl_channel_credentials(*map(read_pem, (files.ca, files.key, files.cert)))
            self._channel = grpc.secure_channel(address, credentials, options=options)
        else:
            self._channel = grpc.insecure_channel(address, options=options)
        self._stub = GenerationStub(self._channel)
        self._lock = threading.RLock()
        self._readers: dict[Handle, threading.Thread] = {}
        self._is_closed = False

    def release(self, request_id: str) -> None:
        self._call(self._stub.Release, pb.ReleaseRequest(request_id=str(request_id)))

    def status(self) -> Status:
        return _read_status(self._call(self._stub.GetStatus, pb.StatusRequest()))

    def close(self, drain: bool = True, timeout: float | None = None) -> None:
        """Ends only this client's requests; the server goes on."""
        with self._lock:
            self._is_closed = True
            readers = list(self._readers.values())
        deadline = None if timeout is None else time.monotonic() + (waitable(timeout) or 0)
        try:
            for reader in readers if drain else ():
                reader.join(None if deadline is None else max(deadline - time.monotonic(), 0))
        finally:
            self._channel.close()
            for reader in readers:
                reader.join()

    def _submit_for_result(self, prompt: Prompt, sampling: object) -> Handle:
        return self._start(check_request(prompt, sampling, None, 0, None, None), _UNREAD_CHUNK_SECONDS)

    def _start(self, request: Request, chunk_interval: float = 0.0) -> Handle:
        message = convert.request_to_proto(request)
        message.chunk_interval = chunk_interval
        if message.ByteSize() > MAX_REQUEST_BYTES:
            raise InvalidRequest(f"The request has {message.ByteSize():,} bytes; the limit is {MAX_REQUEST_BYTES:,}.")
        with self._lock:
            self._check_open()
            call: Any = self._stub.Generate(message, metadata=self._metadata)
        num_choices = dict(call.initial_metadata() or ()).get(convert.CHOICES_HEADER)
        if num_choices is None:
            raise self._translate(call)
        handle = Handle(
            ResultBuffer(request.request_id, request.sampling, int(num_choices)), lambda: self._cancel(handle, call)
        )
        with self._lock:
            reader = self._readers[handle] = threading.Thread(target=self._read, args=(call, handle), daemon=True)
            reader.start()
        return handle

    def _change(self, change: Change) -> int:
        """It has no deadline, since it waits for the open requests."""
        if change.kind == "update_weights" and not isinstance(change.source, str | os.PathLike):
            raise InvalidRequest("A server takes only a folder of weights. Tensors need a Pool.", "source")
        folder = os.fspath(change.source) if isinstance(change.source, str | os.PathLike) else ""
        method = getattr(self._stub, convert.CHANGE_METHODS[change.kind])
        return int(
            self._call(
                method, pb.ChangeRequest(folder=folder, cancel_open=not change.drain, name=change.name), None
            ).weights_version
        )

    def _cancel(self, handle: Handle, call: Any) -> None:
        """Cancels by id, so that the stream still ends with its usage. Once this returns, the id may be used again."""
        with suppress(grpc.RpcError, ValueError, TimeoutError):  # ValueError: the channel is closed.
            self._stub.Cancel(pb.CancelRequest(request_id=handle.request_id), _CANCEL_SECONDS, self._metadata)
            handle.result(_CANCEL_SECONDS)
        call.cancel()

    def _read(self, call: Any, handle: Handle) -> None:
        buffer = handle.buffer
        with suppress(grpc.RpcError):
            for message in call:
                _record(message, buffer)
        if not handle.done():
            was_cancelled = call.cancelled() or (self._is_closed and call.code() == grpc.StatusCode.CANCELLED)
            usage = Usage(completion_tokens=sum(len(log.token_ids) for log in buffer.logs))
            error = None if was_cancelled else Error.of(self._translate(call))
            buffer.finish(Summary(usage=usage, error=error), "error" if error else "cancelled")
        with self._lock:
            del self._readers[handle]

    def _call(self, method: Any, message: object, timeout: float | None = _CALL_SECONDS) -> Any:
        self._check_open()
        try:
            return method(message, timeout=timeout, metadata=self._metadata)
        except grpc.RpcError as error:
            raise self._translate(error) from None

    def _check_open(self) -> None:
        if self._is_closed:
            raise Unavailable("The client is closed.")

    def _translate(self, call: Any) -> ShardstepError:
        if type(error := error_from(call.code(), call.details(), call.trailing_metadata() or ())) is not Unavailable:
            return error
        was_hung_up_on = "failed to connect" in call.details() and "refused" not in call.details()
        hint = " Do both ends agree on TLS?" if was_hung_up_on else ""
        return Unavailable(f"{self._address} is unavailable: {call.details()}{hint}")


def _read_status(message: pb.Status) -> Status:
    def read(kind: type, source: object) -> dict[str, Any]:
        return {field.name: getattr(source, field.name) for field in fields(kind)}

    workers = [Worker(**read(Worker, each)) for each in message.workers]
    return replace(Status(**read(Status, message)), workers=workers, adapters=list(message.adapters))


def _record(message: pb.Chunk, buffer: ResultBuffer) -> None:
    reason = cast(FinishReason, message.finish_reason)
    with buffer.writing() as logs:
        log = logs[message.index]
        log.texts.append(message.text)
        log.reasonings.append(message.reasoning)
        log.call_pieces += map(convert.call_from_proto, message.tool_calls)
        log.token_ids += message.token_ids
        log.logprobs += message.logprobs
        for alternatives in message.top_logprobs:
            log.top_logprobs.append(convert.alternatives_from_proto(alternatives).items())
        log.timestamps += message.timestamps
        log.finish_reason = reason or None
        if message.HasField("usage"):
            buffer.finish(convert.summary_from_proto(message), reason)
