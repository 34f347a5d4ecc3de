"""Between the API's types and protobuf messages."""

import json
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, get_args

from shardstep.cluster.api.change import ChangeKind
from shardstep.cluster.api.chat import Chat
from shardstep.cluster.api.checks import Prompt, Request, check_request
from shardstep.cluster.api.errors import InvalidRequest
from shardstep.cluster.api.results import Chunk, Error, Summary, Timings, ToolCall, Usage
from shardstep.cluster.api.sizes import MAX_TOOLS, check_prompt_size
from shardstep.engine.core.sampling import Sampling
from shardstep.proto.v1 import generation_pb2 as pb

CHOICES_HEADER = "shardstep-choices"
"""The initial metadata gives the number of choices under this key, since the model's defaults can set `n`."""
CHANGE_METHODS: dict[ChangeKind, str] = {kind: kind.title().replace("_", "") for kind in get_args(ChangeKind)}


def request_to_proto(request: Request) -> pb.GenerateRequest:
    prompt: dict[str, Any]
    if isinstance(request.prompt, Chat):
        prompt = {"chat": _chat_to_proto(request.prompt)}
    else:
        prompt = {"text": request.prompt} if isinstance(request.prompt, str) else {"tokens": {"ids": request.prompt}}
    arguments = {name: json.dumps(values) for name, values in (request.sampling.processor_args or {}).items()}
    sampling: Any = vars(request.sampling) | {"processor_args": arguments}
    options = {name: getattr(request, name) for name in ("request_id", "priority", "timeout", "hold")}
    return pb.GenerateRequest(**prompt, sampling=sampling, **options)


def request_from_proto(message: pb.GenerateRequest) -> Request:
    return check_request(
        prompt_from_proto(message),
        _sampling_from_proto(message.sampling),
        message.request_id or None,
        message.priority,
        message.timeout if message.HasField("timeout") else None,
        message.hold if message.HasField("hold") else None,
    )


def prompt_from_proto(message: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    check_prompt_size(num_ids=len(message.tokens.ids), num_messages=len(message.chat.messages))
    check_prompt_size(num_messages=sum(1 + len(item.parts) + len(item.tool_calls) for item in message.chat.messages))
    match message.WhichOneof("prompt"):
        case "text":
            return message.text
        case "tokens":
            return list(message.tokens.ids)
        case "chat":
            return _chat_from_proto(message.chat)
    raise InvalidRequest("The request has no prompt: set one of text, tokens and chat.", "prompt")


def _sampling_from_proto(message: pb.Sampling) -> Sampling:
    arguments = {name: _read_json(text, "processor_args") for name, text in message.processor_args.items()}
    return replace(Sampling(**_present(message)), processor_args=arguments)


def chunk_to_proto(chunk: Chunk) -> pb.Chunk:
    # Unset fields are left out, since protobuf takes as long over a None as over a value.
    values = {name: value for name, value in vars(chunk).items() if value is not None}
    for name in values.keys() & {"top_logprobs", "prompt_top_logprobs"}:
        values[name] = [{"logprobs": alternatives} for alternatives in values[name]]
    for name in values.keys() & {"usage", "timings", "error"}:
        values[name] = vars(values[name])
    values["tool_calls"] = list(map(vars, chunk.tool_calls))
    if chunk.prompt_logprobs:
        values["prompt_logprobs"] = [math.nan if value is None else value for value in chunk.prompt_logprobs]
    return pb.Chunk(**values)


def summary_from_proto(message: pb.Chunk) -> Summary:
    alternatives = [alternatives_from_proto(item) for item in message.prompt_top_logprobs[1:]]
    return Summary(
        usage=Usage(**_present(message.usage)),
        prompt_logprobs=[None, *message.prompt_logprobs[1:]] if message.prompt_logprobs else None,
        prompt_top_logprobs=[None, *alternatives] if message.prompt_logprobs else None,
        seed=message.seed,
        timings=Timings(**_present(message.timings)),
        error=Error(message.error.code, message.error.message) if message.HasField("error") else None,
        weights_version=message.weights_version,
    )


def alternatives_from_proto(message: pb.Alternatives) -> dict[int, float]:
    """A protobuf map has no order, and the API lists the likeliest token first."""
    return dict(sorted(message.logprobs.items(), key=lambda pair: (-pair[1], pair[0])))


def call_from_proto(message: pb.ToolCall) -> ToolCall:
    return ToolCall(index=message.index, id=message.id, name=message.name, arguments=message.arguments)


def _chat_to_proto(chat: Chat) -> dict[str, Any]:
    write = partial(json.dumps, ensure_ascii=False)
    return vars(chat) | {
        "messages": list(map(_message_to_proto, chat.messages)),
        "tools": list(map(write, chat.tools or ())),
        "tool_choice": chat.tool_choice if isinstance(chat.tool_choice, str) else write(chat.tool_choice),
        "template_args": write(chat.template_args) if chat.template_args else "",
    }


def _chat_from_proto(message: pb.Chat) -> Chat:
    if len(message.tools) > MAX_TOOLS:
        raise InvalidRequest(f"tools may have at most {MAX_TOOLS:,} items; it has {len(message.tools):,}.", "tools")
    fields: dict[str, Any] = _present(message) | {
        "messages": list(map(_message_from_proto, message.messages)),
        "tools": [_read_json(text, "tools") for text in message.tools],
    }
    if message.template_args:
        fields["template_args"] = _read_json(message.template_args, "template_args")
    if message.tool_choice.lstrip().startswith("{"):
        fields["tool_choice"] = _read_json(message.tool_choice, "tool_choice")
    return Chat(**fields)


def _message_to_proto(message: Mapping[str, Any]) -> dict[str, Any]:
    calls = [{"id": call.get("id"), **call["function"]} for call in message.get("tool_calls", ())]
    if isinstance(message["content"], str):
        return {**message, "tool_calls": calls}
    return {**message, "tool_calls": calls, "content": "", "parts": [part["text"] for part in message["content"]]}


def _message_from_proto(message: pb.Message) -> dict[str, Any]:
    if message.content and message.parts:
        raise InvalidRequest("A message has both content and parts: give one of them.", "prompt")
    fields = _present(message)
    parts = [{"type": "text", "text": text} for text in fields.pop("parts", ())]
    calls = list(map(call_from_proto, message.tool_calls))
    return fields | {"role": message.role, "content": parts or message.content, "tool_calls": calls}


def _read_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"A value of {name} is not JSON: {error}.", name) from None


def _present(message: Any) -> dict[str, Any]:
    return {field.name: value for field, value in message.ListFields()}
