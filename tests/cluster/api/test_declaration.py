"""What follows from the declaration of `Sampling`. A new plain field is covered here without an edit."""

from collections.abc import Mapping, Sequence
from typing import Literal, get_args, get_origin

import click
import pytest
from google.protobuf.descriptor import FieldDescriptor

from shardstep import InvalidRequest, Sampling
from shardstep.cluster.admission.admitter import Admitter, Defaults
from shardstep.cluster.admission.grammar_compiler import GrammarCompiler
from shardstep.cluster.admission.reply_planner import ReplyPlanner
from shardstep.cluster.api.checks import check_request, check_sampling
from shardstep.cluster.cli.flags import read_sampling, sampling_flags
from shardstep.cluster.openai.calls import COMPLETIONS, read_call
from shardstep.cluster.replies.finding import find_syntax
from shardstep.cluster.text.tokenizer import Tokenizer
from shardstep.cluster.transport.convert import request_from_proto, request_to_proto
from shardstep.engine.core.sampling import MAX_INT32, PLAIN_DEFAULTS, SAMPLING_FIELDS
from shardstep.proto.v1 import generation_pb2 as pb
from shardstep.worker.wire import Reader, pack_command

PROTO_TYPES = {
    Literal: FieldDescriptor.TYPE_STRING,
    bool: FieldDescriptor.TYPE_BOOL,
    int: FieldDescriptor.TYPE_INT32,
    float: FieldDescriptor.TYPE_DOUBLE,
    str: FieldDescriptor.TYPE_STRING,
}


def proto_form(declared):
    """Whether the field must be repeated in the .proto, and its type there."""
    kinds = {get_origin(kind) or kind: get_args(kind) for kind in get_args(declared.type)}
    if Sequence in kinds:
        return True, PROTO_TYPES[kinds[Sequence][0]]
    if Mapping in kinds and str not in kinds:
        return True, FieldDescriptor.TYPE_MESSAGE
    if int in kinds and declared.metadata["le"] > MAX_INT32:
        return False, FieldDescriptor.TYPE_INT64
    return False, next(PROTO_TYPES[kind] for kind in kinds if kind in PROTO_TYPES)


def test_the_proto_has_the_declared_fields_with_their_types_and_can_leave_each_unset():
    in_proto = pb.Sampling.DESCRIPTOR.fields
    found = {field.name: (field.is_repeated, field.type) for field in in_proto}
    assert found == {name: proto_form(declared) for name, declared in SAMPLING_FIELDS.items()}
    assert all(field.is_repeated or field.has_presence for field in in_proto)


def rule_at_a_rank(sampling):
    """The rule, after it has crossed gRPC, admission and the wire."""
    request = request_from_proto(request_to_proto(check_request([1], sampling, None, 0, None, None)))
    tokenizer, compiler = Tokenizer(None), GrammarCompiler(None)
    planner = ReplyPlanner(find_syntax(None, None), tokenizer, compiler)
    admitter = Admitter(tokenizer, Defaults(Sampling()), 10, 10, 10, (), compiler, planner)
    (command,) = Reader().commands(pack_command(admitter.resolve(request)[1]))
    return command.rule


@pytest.mark.parametrize(("name", "default"), PLAIN_DEFAULTS.items())
def test_a_plain_field_reaches_the_ranks_from_python_a_flag_and_http(name, default):
    dashed, limits = name.replace("_", "-"), SAMPLING_FIELDS[name].metadata
    if isinstance(default, bool):
        value, argument = not default, f"--no-{dashed}" if default else f"--{dashed}"
    else:
        value = type(default)((limits["ge"] + 3 * limits["le"]) / 4)
        argument = f"--{dashed}={value}"
    command = click.command()(sampling_flags(lambda **flags: read_sampling(flags)))
    by_flag = command.main([argument], standalone_mode=False)
    by_http = read_call(COMPLETIONS, {"prompt": "a", name: value}, Sampling()).sampling
    found = [getattr(rule_at_a_rank(each), name) for each in (Sampling(**{name: value}), by_flag, by_http, Sampling())]
    assert found == [value, value, value, default] and value != default


@pytest.mark.parametrize("name", [name for name, declared in SAMPLING_FIELDS.items() if "le" in declared.metadata])
def test_a_number_is_taken_up_to_its_declared_limits_and_no_further(name):
    limits = SAMPLING_FIELDS[name].metadata
    for limit, beyond in ((limits["ge"], limits["ge"] - 1), (limits["le"], limits["le"] + 1)):
        assert getattr(check_sampling(Sampling(**{name: limit})), name) is not None
        with pytest.raises(InvalidRequest, match=f"^{name} must be an? (integer|number) from") as refusal:
            check_sampling(Sampling(**{name: beyond}))
        assert refusal.value.param == name
