"""The flags that several commands share, made from the declarations of `Options` and `Sampling`."""

import codecs
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields, replace
from functools import partial
from pathlib import Path
from types import NoneType
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from shardstep.cluster.api.errors import InvalidOption, InvalidRequest
from shardstep.cluster.api.generation_config import SAMPLING_NAMES
from shardstep.cluster.api.options import DEFAULT_MODEL, OPTIONS, Options, read_text, resolve_options
from shardstep.cluster.batch.spec import InputFlags
from shardstep.cluster.cli import logs
from shardstep.engine.core.sampling import SAMPLING_FIELDS, Sampling

logger = logging.getLogger(__name__)
Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)
model_argument = click.argument("model_argument", metavar="[MODEL]", required=False)  # The same as --model.
_SAMPLING_FLAGS = [name for name in SAMPLING_FIELDS if name != "do_sample"]  # --temperature 0 does its work.
_FLAG_NOTES = {"json_schema": " Give it as JSON, or as the path of a file."}


def pool_flags(command: Command) -> Command:
    text = "A TOML or YAML file of options. A flag beats a SHARDSTEP_* variable, which beats the file."
    return click.option("--config", type=FILE, help=text)(_add_flags(OPTIONS.values(), command))


def sampling_flags(command: Command) -> Command:
    return _add_flags(map(SAMPLING_FIELDS.__getitem__, _SAMPLING_FLAGS), command)


def input_flags(command: Command) -> Command:
    return _add_flags(fields(InputFlags), command)


def client_flags(command: Command) -> Command:
    for name, text in (
        ("key", "The key of that certificate."),
        ("cert", "This client's certificate, for mutual TLS."),
        ("ca", "Use TLS, and trust the authority in this PEM file."),
    ):
        command = click.option(f"--tls-{name}", type=FILE, help=text)(command)
    text = "Use TLS with --server, and trust the public authorities. An API key is read from SHARDSTEP_API_KEY."
    return click.option("--tls", is_flag=True, help=text)(command)


def log_flags(command: Command) -> Command:
    for name, choices, choose, text in (
        ("level", ("debug", "info", "warning", "error"), logs.choose_level, "Default: info."),
        ("format", ("text", "json"), logs.choose_format, "Default: text."),
    ):
        command = click.option(
            f"--log-{name}",
            type=click.Choice(choices, case_sensitive=False),
            envvar=f"SHARDSTEP_LOG_{name.upper()}",
            is_eager=True,
            expose_value=False,
            callback=lambda _, __, value, choose=choose: value and choose(value),
            help=text,
        )(command)
    return command


def read_client_options(flags: dict[str, Any]) -> dict[str, Any]:
    return {name: flags[name] for name in ("tls", "tls_ca", "tls_cert", "tls_key") if flags[name]}


def read_input_flags(flags: dict[str, Any]) -> InputFlags:
    given = InputFlags(**{each.name: flags[each.name] for each in fields(InputFlags)} | {"chat": flags["chat"] or None})
    try:
        return replace(given, encoding=given.encoding and codecs.lookup(given.encoding).name)
    except LookupError:
        raise InvalidOption(f"There is no encoding {given.encoding}. Examples are cp1252, gbk and shift_jis.") from None


def read_rates(values: Iterable[str]) -> list[float]:
    with suppress(ValueError):
        rates = [float(part) for value in values for part in value.split(",")]
        if all(rate > 0 for rate in rates):
            return rates
    raise click.BadParameter("A rate must be a number above 0.")


def read_sampling(flags: dict[str, Any]) -> Sampling:
    from shardstep.cluster.api.checks import check_sampling  # It loads pydantic, which --help does without.

    given = {name: flags[name] for name in _SAMPLING_FLAGS}
    schema = given["json_schema"]
    if schema and (os.path.exists(schema) or not schema.lstrip().startswith(("{", "[", "'"))):
        given["json_schema"] = read_text(Path(os.path.expanduser(schema)), "--json-schema file").strip()
    try:
        return check_sampling(Sampling(**given))
    except InvalidRequest as error:
        raise InvalidOption(str(error)) from None


def read_options(flags: dict[str, Any]) -> Options:
    given = {name: flags[name] for name in OPTIONS}
    if (model := flags.get("model_argument")) is not None:
        if given["model"] not in (None, model):
            raise InvalidOption(f"The model is given twice: as {model}, and as --model {given['model']}.")
        given["model"] = model
    options = resolve_options(given, flags["config"])
    if options.model is None:
        logger.info("No --model is given, so using %s.", DEFAULT_MODEL)
    return replace(options, model=options.model or DEFAULT_MODEL)


def refuse_pool_flags(flags: dict[str, Any]) -> None:
    if (model := flags.get("model_argument")) is not None:
        raise InvalidOption(f"The model {model} is for a pool of the command's own, so it cannot go with --server.")
    for name in (*OPTIONS, "config"):
        if flags[name] is not None:
            raise InvalidOption(f"{_dashed(name)} sets up a pool, so it cannot go with --server.")


def _add_flags(declared: Iterable[Field[Any]], command: Command) -> Command:
    for field in reversed(list(declared)):
        command = _declared_flag(field)(command)
    return command


def _declared_flag(field: Field[Any]) -> Callable[[Command], Command]:
    kinds = get_args(field.type) if NoneType in get_args(field.type) else (field.type,)
    by_origin = {get_origin(kind) or kind: get_args(kind) for kind in kinds}
    text = field.metadata["description"] + _FLAG_NOTES.get(field.name, "")
    if (unset := field.metadata["unset"]) is not None:
        text += (
            f" Default: the model's, else {unset}." if field.name in SAMPLING_NAMES.values() else f" Default: {unset}."
        )
    option = partial(click.option, _dashed(field.name), help=text)
    if bool in by_origin:
        return click.option(f"{_dashed(field.name)}/{_dashed(f'no_{field.name}')}", default=None, help=text)
    if Literal in by_origin:
        return option(type=click.Choice(by_origin[Literal]))
    if Sequence in by_origin:
        return option(type=by_origin[Sequence][0], multiple=True, help=f"{text} May be repeated.")
    if Mapping in by_origin and str not in by_origin:
        return option(type=json.loads, metavar="JSON")
    return option(type=next((kind for kind in (int, float) if kind in by_origin), str))


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")
