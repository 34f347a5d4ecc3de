"""The messages between the driver and rank 0. Commands go to the rank, and reports and answers come back.

Each message is a frame: its length in four bytes, then that many bytes of MessagePack.
"""

from array import array
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, cast

import msgspec

from shardstep.engine.core.messages import Admit, Cancel, Command, Report
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.errors import EngineError
from shardstep.worker.changes import Answer, ChangeAdapters, GroupCommand

_HEADER_BYTES = 4
_BINARY_TAG = b"\xc6"  # MessagePack's bin 32, which a length in four bytes follows.


class Stop(IntEnum):
    """Whether the ranks should keep stepping. The state only rises, and the highest among the ranks counts."""

    RUN = 0
    DRAIN = 1
    ABORT = 2


AnyCommand = Command | GroupCommand | Stop


class _AdmitMessage(msgspec.Struct, tag="admit", array_like=True):
    fields: Any
    """An `Admit`. It is decoded without its annotations, because msgspec would refuse an `array` as a `Sequence`."""


class _CancelMessage(msgspec.Struct, tag="cancel", array_like=True):
    command: Cancel


class _StopMessage(msgspec.Struct, tag="stop", array_like=True):
    command: Stop


class _GroupMessage(msgspec.Struct, tag="group", array_like=True):
    command: GroupCommand


def _encode_other(value: object) -> object:
    """An `array` travels as its bytes. As a list it would cost each rank ten times the memory, and delay a step."""
    if isinstance(value, array):
        return msgspec.msgpack.Ext(ord(value.typecode), value.tobytes())
    for plain_type in (int, float, str):  # msgspec does not take subclasses, such as a user's numpy.float64.
        if isinstance(value, plain_type):
            return plain_type(value)
    raise TypeError(f"A {type(value).__name__} cannot be sent to a rank.")


def _decode_array(typecode: int, data: memoryview) -> "array[Any]":
    return array(chr(typecode), bytes(data))


_encode = msgspec.msgpack.Encoder(enc_hook=_encode_other).encode
_Message = _AdmitMessage | _CancelMessage | _StopMessage | _GroupMessage
_decode_command = msgspec.msgpack.Decoder(_Message, ext_hook=_decode_array).decode
_decode_report = msgspec.msgpack.Decoder(Report | Answer).decode


def pack_frame(value: object) -> bytes:
    body = _encode(value)
    return len(body).to_bytes(_HEADER_BYTES) + body


def pack_command(command: AnyCommand) -> bytes:
    if isinstance(command, GroupCommand):
        return pack_frame(_GroupMessage(command))
    if isinstance(command, Admit):
        return pack_frame(_AdmitMessage(command))
    return pack_frame(_CancelMessage(command) if isinstance(command, Cancel) else _StopMessage(command))


def pack_pieces(command: AnyCommand) -> list[bytes]:
    """A command's frame in pieces, so that an adapter's weights, which each new group is sent, are not copied."""
    if not isinstance(command, ChangeAdapters) or not command.new:
        return [pack_command(command)]
    weights = command.new.weights  # They are the last thing in the message.
    emptied = _encode(_GroupMessage(msgspec.structs.replace(command, new=command.new._replace(weights=b""))))
    start = emptied.removesuffix(_encode(b"")) + _BINARY_TAG + len(weights).to_bytes(4)
    return [(len(start) + len(weights)).to_bytes(_HEADER_BYTES) + start, weights]


class Reader:
    """Turns a stream's bytes, however they were split, into messages. It keeps an incomplete one for the next call."""

    def __init__(self) -> None:
        self._unread = bytearray()

    def commands(self, data: bytes) -> Iterator[AnyCommand]:
        return map(_unpack_command, self.frames(data))

    def reports(self, data: bytes) -> Iterator[Report | Answer]:
        return map(_decode_report, self.frames(data))

    def frames(self, data: bytes) -> list[bytearray]:
        """The body of each frame that `data` completes."""
        unread, bodies = self._unread, []
        unread += data
        while unread and len(unread) >= (end := _HEADER_BYTES + int.from_bytes(unread[:_HEADER_BYTES])):
            bodies.append(unread[_HEADER_BYTES:end])
            del unread[:end]
        return bodies


def _unpack_command(body: bytearray) -> AnyCommand:
    try:
        message = _decode_command(body)
        if not isinstance(message, _AdmitMessage):
            return cast(AnyCommand, message.command)
        admit = Admit._make(message.fields)
        return admit._replace(rule=SamplingRule._make(admit.rule))
    except (msgspec.DecodeError, TypeError) as error:
        raise EngineError(
            f"The driver sent a command that this rank does not know ({error}). Install the same version of Shardstep "
            "on every node."
        ) from error
