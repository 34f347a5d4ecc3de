"""The public surface, a fact a line."""

import inspect
from dataclasses import fields, is_dataclass

import click

import shardstep
from shardstep.cluster.api.options import OPTIONS
from shardstep.cluster.api.results import Choice, Error, Timings, ToolCall, Usage, Worker
from shardstep.cluster.cli.bench import Figures
from shardstep.cluster.cli.main import commands
from shardstep.cluster.openai import bodies, calls
from shardstep.cluster.plan import PoolPlan, RankPlan
from shardstep.cluster.serve.http.routes import make_app
from shardstep.cluster.translations.conversation import SHARED_FIELDS
from shardstep.cluster.translations.messages import request as messages
from shardstep.cluster.translations.responses import request as responses
from shardstep.proto.v1 import generation_pb2 as pb
from support.clients import scrape

PROTOCOLS = ("__enter__", "__iter__", "__aiter__", "__await__")


def metric_names(service):
    names = [
        line.split()[2] for line in service._gateway.metrics.render().decode().splitlines() if line.startswith("# TYPE")
    ]
    return [name for name in names if not name.startswith("shardstep_process_")]


def describe(service):
    routes = [
        f"http {method} {route.path}"
        for route in make_app(service._gateway).routes
        for method in sorted(route.methods - {"HEAD"})
    ]
    names = (*calls.HTTP_SAMPLING_FIELDS, *calls.IGNORED_FIELDS, *calls._NEUTRAL, *bodies.ChatBody.model_fields)
    routes += [f"http field {name}" for name in dict.fromkeys(names)]
    for api, taken in (("responses", responses.FIELDS), ("messages", messages.FIELDS)):
        routes += [f"http {api} field {name}" for name in sorted(taken - SHARED_FIELDS)]
    metrics = [f"metric {name}" for name in metric_names(service)]
    metrics += [f"metric {name}" for name in scrape(service) if " " in name and "_bucket" not in name]
    return [*_python(), *(f"option {name}" for name in OPTIONS), *_commands(), *_grpc(), *routes, *metrics]


def _python():
    # These are in results, or in a command's JSON.
    shown = (Choice, Error, Timings, ToolCall, Usage, Worker, Figures, PoolPlan, RankPlan)
    for kind in (*(getattr(shardstep, name) for name in shardstep.__all__), *shown):
        if is_dataclass(kind):
            yield from (f"python {kind.__name__}.{field.name}" for field in fields(kind))
        elif issubclass(kind, Exception):
            yield f"python {kind.__name__}({kind.__base__.__name__}) {kind.code}"
        else:
            for name, method in inspect.getmembers(kind, inspect.isfunction):
                if (
                    not name.startswith("_")
                    or name in PROTOCOLS
                    or (name == "__init__" and kind is not shardstep.Handle)
                ):
                    yield from _method(f"python {kind.__name__}.{name}", method)


def _method(title, method):
    yield title
    for place, parameter in enumerate([*inspect.signature(method).parameters.values()][1:]):
        position = f" {place}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        yield f"{title}{position} {parameter.replace(annotation=parameter.empty)}"


def _commands():
    for name, command in commands.commands.items():
        for parameter in command.params:
            choices = parameter.type.choices if isinstance(parameter.type, click.Choice) else ()
            for flag in (*parameter.opts, *parameter.secondary_opts):
                yield f"command {name} {flag}"
                yield from (f"command {name} {flag} {choice}" for choice in choices if name == "serve")


def _grpc():
    for method in pb.DESCRIPTOR.services_by_name["Generation"].methods:
        stream = "stream " if method.server_streaming else ""
        yield f"grpc {method.full_name} {method.input_type.name} {stream}{method.output_type.name}"
    for message in pb.DESCRIPTOR.message_types_by_name.values():
        for field in message.fields:
            kind = field.message_type.name if field.message_type else f"type {field.type}"
            shape = "repeated" if field.is_repeated else "optional" if field.has_presence else "plain"
            yield f"grpc {message.name}.{field.name} = {field.number}, {shape} {kind}"
