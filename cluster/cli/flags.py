"""The flags that several commands share, made from the declarations of `Options` and `Sampling`."""

import codecs
import json
import logging
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import Field, fields, replace
from functools import partial, reduce
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import click

from shardstep.cluster.api.errors import InvalidOption, InvalidRequest
from shardstep.cluster.api.generation_config import SAMPLING_NAMES
from shardstep.cluster.api.options import DEFAULT_MODEL, OPTIONS, Options, read_text, resolve_options
from shardstep.cluster.batch.spec import InputFlags
from shardstep.cluster.cli import logs
from shardstep.engine.core.sampling import SAMPLING_FIELDS, Sampling

logger = logging.getLogger(__name__)
Flags = Callable[[Callable[..., Any]], Callable[..., Any]]

FILE = click.Path(dir_okay=False, path_type=Path)
model_argument = click.argument("model_argument", metavar="[MODEL]", required=False)  # The same as --model.
_SAMPLING_FLAGS = [name for name in SAMPLING_FIELDS if name != "do_sample"]  # --temperature 0 does its work.
_FLAG_NOTES = {"json_schema": " Give it as JSON, or as the path of a file."}
_REPEATED_FLAGS = {"served_names": ("--served-name", "TEXT"), "adapters": ("--adapter", "NAME=PATH")}
_CONFIG_HELP = "A TOML or YAML file of options. A flag beats a SHARDSTEP_* variable, which beats the file."
_TLS_HELP = "Use TLS with --server, and trust the public authorities. An API key is read from SHARDSTEP_API_KEY."


def _together(*flags: Flags) -> Flags:
    """One decorator for several flags, which --help lists in this order."""
    return lambda command: reduce(lambda inner, flag: flag(inner), reversed(flags), command)


def _declared_flag(field: Field[Any]) -> Flags:
    kinds = get_args(field.type) if NoneType in get_args(field.type) else (field.type,)
    by_origin = {get_origin(kind) or kind: get_args(kind) for kind in kinds}
    text = field.metadata["description"] + _FLAG_NOTES.get(field.name, "")
    if (unset := field.metadata["unset"]) is not None:
        text += (
            f" Default: the model's, else {unset}." if field.name in SAMPLING_NAMES.values() else f" Default: {unset}."
        )
    option = partial(click.option, _dashed(field.name), help=text)
    if field.name in _REPEATED_FLAGS:
        flag, metavar = _REPEATED_FLAGS[field.name]
        text += " May be repeated."
        return click.option(flag, field.name, metavar=metavar, multiple=True, callback=_none_if_empty, help=text)
    if field.name == "adapter":  # --adapter loads one.
        return click.option("--use-adapter", field.name, metavar="NAME", help=text)
    if bool in by_origin:
        return click.option(f"{_dashed(field.name)}/{_dashed(f'no_{field.name}')}", default=None, help=text)
    if Literal in by_origin:
        return option(type=click.Choice(by_origin[Literal]))
    if Sequence in by_origin:
        return option(type=by_origin[Sequence][0], multiple=True, help=f"{text} May be repeated.")
    if Mapping in by_origin and str not in by_origin:
        return option(type=json.loads, metavar="JSON")
    return option(type=next((kind for kind in (int, float) if kind in by_origin), str))


def _none_if_empty(context: click.Context, parameter: click.Parameter, values: Sequence[str]) -> Sequence[str] | None:
    return values or None


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")


def _log_flag(name: str, choices: Sequence[str], choose: Callable[[str], object], default: str) -> Flags:
    return click.option(
        f"--log-{name}",
        type=click.Choice(choices, case_sensitive=False),
        envvar=f"SHARDSTEP_LOG_{name.upper()}",
        is_eager=True,
        expose_value=False,
        callback=lambda _, __, value: value and choose(value),
        help=f"Default: {default}.",
    )


pool_flags = _together(click.option("--config", type=FILE, help=_CONFIG_HELP), *map(_declared_flag, OPTIONS.values()))
sampling_flags = _together(*(_declared_flag(SAMPLING_FIELDS[name]) for name in _SAMPLING_FLAGS))
input_flags = _together(*map(_declared_flag, fields(InputFlags)))
client_flags = _together(
    click.option("--tls", is_flag=True, help=_TLS_HELP),
    click.option("--tls-ca", type=FILE, help="Use TLS, and trust the authority in this PEM file."),
    click.option("--tls-cert", type=FILE, help="This client's certificate, for mutual TLS."),
    click.option("--tls-key", type=FILE, help="The key of that certificate."),
)
log_flags = _together(
    _log_flag("format", ("text", "json"), logs.choose_format, "text"),
    _log_flag("level", ("debug", "info", "warning", "error"), logs.choose_level, "info"),
)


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
            flag = _REPEATED_FLAGS[name][0] if name in _REPEATED_FLAGS else _dashed(name)
            raise InvalidOption(f"{flag} sets up a pool, so it cannot go with --server.")
