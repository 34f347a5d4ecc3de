"""The messages between the driver and rank 0: a stream of msgpack arrays. Commands go down, reports come up."""

from array import array
from collections.abc import Iterator
from enum import IntEnum
from typing import Any

import msgpack

from shardstep.engine.core.messages import Admit, Cancel, Command, Load, Output, Report, Sample, Scored, Started
from shardstep.engine.core.rule import SamplingRule


class Stop(IntEnum):
    """The stop state. It only rises, and the highest among the ranks counts."""

    RUN = 0
    DRAIN = 1
    ABORT = 2


def pack_command(command: Command | Stop) -> bytes:
    return msgpack.packb((type(command).__name__, command), default=_pack_array)


def pack_report(report: Report) -> bytes:
    return msgpack.packb(report)


def _pack_array(values: "array[Any]") -> msgpack.ExtType:
    """As its bytes. Long lists of numbers would cost each rank ten times the memory, and hold up a step."""
    return msgpack.ExtType(ord(values.typecode), values.tobytes())


def _unpack_array(code: int, data: bytes) -> "array[Any]":
    return array(chr(code), data)


class Reader:
    """Messages from bytes that arrive in any pieces."""

    def __init__(self) -> None:
        self._unpacker = msgpack.Unpacker(max_buffer_size=0, use_list=False, ext_hook=_unpack_array)

    def commands(self, data: bytes) -> Iterator[Command | Stop]:
        for kind, fields in self._feed(data):
            if kind == "Admit":
                admit = Admit._make(fields)
                yield admit._replace(rule=SamplingRule._make(admit.rule))
            else:
                yield Cancel._make(fields) if kind == "Cancel" else Stop(fields)

    def reports(self, data: bytes) -> Iterator[Report]:
        for started, scored, outputs, load, *counts in self._feed(data):
            yield Report(
                [Started._make(fields) for fields in started],
                [Scored(sequence_id, Sample._make(sample)) for sequence_id, sample in scored],
                [Output(sequence_id, Sample._make(sample), reason) for sequence_id, sample, reason in outputs],
                Load._make(load),
                *counts,
            )

    def _feed(self, data: bytes) -> Iterator[Any]:
        self._unpacker.feed(data)
        return iter(self._unpacker)
