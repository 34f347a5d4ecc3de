from array import array

import numpy
import pytest

from shardstep.engine.core.messages import Admit, Cancel, Drafted, Load, Output, Report, Sample, Scored, Started
from shardstep.engine.core.rule import SamplingRule
from shardstep.engine.errors import EngineError
from shardstep.engine.spec.adapters import Adapter, LowRank
from shardstep.worker.changes import ChangeAdapters
from shardstep.worker.wire import Reader, Stop, pack_command, pack_frame, pack_pieces

ADMIT = Admit(7, array("i", range(70_000, 71_000)), 1000, 1200, SamplingRule())


@pytest.mark.parametrize("piece", [1, 3, 1 << 20])
def test_commands_arrive_whole_and_in_order_however_the_stream_is_split(piece):
    stream, reader = b"".join(map(pack_command, [Cancel(1, True), ADMIT, Stop.DRAIN])), Reader()
    pieces = (stream[start : start + piece] for start in range(0, len(stream), piece))
    cancel, admit, stop = (command for data in pieces for command in reader.commands(data))
    assert type(cancel) is Cancel and cancel == (1, True)
    assert type(admit) is Admit and admit[:4] == ADMIT[:4]
    assert stop is Stop.DRAIN


def test_every_field_of_the_sampling_rule_arrives():
    rule = SamplingRule._make(range(len(SamplingRule._fields)))
    (admit,) = Reader().commands(pack_command(ADMIT._replace(rule=rule)))
    assert type(admit.rule) is SamplingRule and admit.rule == rule


def test_arrays_travel_as_their_bytes_and_arrive_as_arrays():
    values, output = array("f", [0.5] * 1000), array("i", range(70_000, 71_000))
    packed = pack_command(ADMIT._replace(rule=SamplingRule(bias_values=values), resumed=[(2, output)]))
    (admit,) = Reader().commands(packed)
    assert (admit.token_ids, admit.rule.bias_values, admit.resumed[0][1]) == (ADMIT.token_ids, values, output)
    assert len(packed) < 3 * 4000 + 300


@pytest.mark.parametrize("size", [0, 9, 100_000])
def test_an_adapter_s_weights_are_sent_without_a_copy(size):
    command = ChangeAdapters(3, [1, 2], Adapter(2, {"up": LowRank("a", "b", 8, 0.5)}, b"w" * size))
    pieces = pack_pieces(command)
    assert pieces[-1] is command.new.weights
    assert list(Reader().commands(b"".join(pieces + pack_pieces(Stop.DRAIN)))) == [command, Stop.DRAIN]


def test_numpy_s_floats_and_strings_arrive_as_plain_ones():
    rule = SamplingRule(temperature=numpy.float64(0.7), cache_salt=numpy.str_("team"))
    (admit,) = Reader().commands(pack_command(ADMIT._replace(rule=rule)))
    assert (admit.rule.temperature, admit.rule.cache_salt) == (0.7, "team")


@pytest.mark.parametrize(
    "message", [("sleep", 1), ("stop", 9), ("admit", (*ADMIT, 0)), ("admit", ADMIT._replace(rule=(*ADMIT.rule, 0)))]
)
def test_an_unknown_command_is_an_error_and_not_a_stop(message):
    with pytest.raises(EngineError, match="same version of Shardstep"):
        list(Reader().commands(pack_frame(message)))


def test_a_report_keeps_its_types_and_the_bits_of_its_logprobs():
    sample = Sample(5, -0.1, [(5, -0.1), (6, -float("inf"))])
    failed = Output(2, Sample(-1, None, [], "Why."), "error")
    report = Report([Started(1, 16)], [Scored(1, sample)], [Output(1, sample, None), failed], Load(1, 2, 3, 4), 5, 6)
    report = report._replace(drafted=[Drafted(1, 3, 2)])
    (received,) = Reader().reports(pack_frame(report))
    assert repr(received) == repr(report)
