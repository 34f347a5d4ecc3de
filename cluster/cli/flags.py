"""The flags that several commands share, made from the lists that the Python API has."""

import codecs
import json
import logging
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click

from shardstep.cluster.api.checks import check_sampling
from shardstep.cluster.api.errors import InvalidOption, InvalidRequest
from shardstep.cluster.api.options import DEFAULT_MODEL, OPTIONS, Options, read_text, resolve_options
from shardstep.cluster.api.sampling import Sampling
from shardstep.cluster.batch.spec import InputFlags
from shardstep.cluster.cli import logs

logger = logging.getLogger(__name__)
Command = TypeVar("Command", bound=Callable[..., Any])

FILE = click.Path(dir_okay=False, path_type=Path)
_SAMPLING_FLAGS: dict[str, tuple[Any, str]] = {
    "max_tokens": (int, "The most tokens to generate. Default: up to the context limit."),
    "min_tokens": (int, "Do not stop before this many."),
    "temperature": (float, "0 is greedy. Default: the model's, else 1."),
    "top_k": (int, "Sample among this many likeliest tokens."),
    "top_p": (float, "Sample among the likeliest tokens that add up to this."),
    "min_p": (float, "Leave out tokens less likely than this share of the likeliest."),
    "seed": (int, "The same seed gives the same answer."),
    "n": (int, "How many choices."),
    "stop": ([str], "Stop at this text. May be repeated."),
    "stop_token_ids": ([int], "Stop at this token id. May be repeated."),
    "ignore_eos": (bool, "Go on past the model's own end tokens."),
    "repetition_penalty": (float, "Divides the logits of tokens in the prompt or the output."),
    "presence_penalty": (float, "Taken from the logits of tokens in the output."),
    "frequency_penalty": (float, "Taken once for each time that the output has the token."),
    "logit_bias": (json.loads, 'JSON from token id to bias, as in {"50256": -100}.'),
    "logprobs": (int, "Give logprobs, with this many alternatives."),
    "prompt_logprobs": (int, "The same for the prompt."),
    "timestamps": (bool, "Give each token's time."),
    "json_schema": (str, "The output is compact JSON that fits this schema, given as JSON or as the path of a file."),
    "regex": (str, "The whole output matches this."),
    "processor_args": (json.loads, "JSON from a logits processor's name to its arguments."),
}
_INPUT_FLAGS: dict[str, tuple[Any, str]] = {
    "prompt_field": (str, "The column that holds the prompt."),
    "template": (str, "Make each prompt from this text, with a row's value in place of each {column}."),
    "system": (str, "The system message of each chat that has none. Text prompts then become a user's message."),
    "row_settings": (bool, "Whether columns named like sampling fields are settings or data. Needed only in doubt."),
    "last_answer": (
        click.Choice(["drop", "continue", "keep"]),
        "For a chat that ends with the assistant's answer: answer in its place, write on from it, or answer after it.",
    ),
    "format": (
        click.Choice(["jsonl", "json", "csv", "tsv", "parquet", "arrow", "xlsx", "txt"]),
        "The input's format. Default: by its ending.",
    ),
    "encoding": (str, "Of a text input without a byte order mark, such as cp1252. Default: UTF-8."),
}


def pool_flags(command: Command) -> Command:
    for name, field in reversed(OPTIONS.items()):
        kinds = get_args(field.type)
        kind = click.Choice(kinds) if get_origin(field.type) is Literal else next(iter(kinds), field.type)
        default = DEFAULT_MODEL if name == "model" else field.default
        text = field.metadata["description"] + ("" if default in (None, ()) else f" Default: {default}.")
        command = _flag(name, kind, text)(command)
    text = "A TOML or YAML file of options. A flag beats a SHARDSTEP_* variable, which beats the file."
    return click.option("--config", type=FILE, help=text)(command)


def model_argument(command: Command) -> Command:
    """The model as the first argument, which means the same as --model."""
    return click.argument("model_argument", metavar="[MODEL]", required=False)(command)


def sampling_flags(command: Command) -> Command:
    for name, (kind, text) in reversed(_SAMPLING_FLAGS.items()):
        command = _flag(name, kind, text)(command)
    return command


def input_flags(command: Command) -> Command:
    for name, (kind, text) in reversed(_INPUT_FLAGS.items()):
        command = _flag(name, kind, text)(command)
    text = "Send text prompts as a user's message, through the chat template."
    return click.option("--chat", is_flag=True, help=text)(command)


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
    given = InputFlags(chat=flags["chat"] or None, **{name: flags[name] for name in _INPUT_FLAGS})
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


def _flag(name: str, kind: Any, text: str) -> Callable[[Command], Command]:
    if kind is bool:
        return click.option(f"{_dashed(name)}/{_dashed(f'no_{name}')}", default=None, help=text)
    if isinstance(kind, list):
        return click.option(_dashed(name), type=kind[0], multiple=True, help=text)
    return click.option(_dashed(name), type=kind, metavar="JSON" if kind is json.loads else None, help=text)


def _dashed(name: str) -> str:
    return "--" + name.replace("_", "-")
