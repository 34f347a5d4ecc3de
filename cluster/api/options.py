"""The one declaration of a pool's options: its keywords, flags, SHARDSTEP_* variables, config keys and docs table."""

import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any, ClassVar, Literal

import yaml

from shardstep.cluster.api.errors import InvalidOption, brief, describe

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SERVER_FLAGS = (
    *("host", "port", "http_port", "drain_timeout", "api_keys_file", "admin_keys_file"),
    *("tls_cert", "tls_key", "tls_client_ca"),
)
_CHOOSING_FILES = ("model_type", "auto_map", "transformers_weights")


def _option(default: Any, description: str, unset: str | None = None, **limits: float) -> Any:
    """`unset` describes the default, where that is worked out at start."""
    return field(default=default, metadata={"description": description, "unset": unset or default, **limits})


@dataclass(frozen=True)
class Options:
    """`resolve_options` checks the values, by these types and limits."""

    __pydantic_config__: ClassVar = {"allow_inf_nan": False}

    model: str | None = _option(None, "A name on the Hugging Face hub, or a folder.", DEFAULT_MODEL, min_length=1)
    revision: str | None = _option(None, "A branch, tag or commit of the model on the hub.")
    served_names: tuple[str, ...] = _option(
        (), "What HTTP calls the model. Replies give the first.", "the hub's name, or the folder's last part"
    )
    chat_template: str | None = _option(None, "A Jinja file that replaces the model's chat template.", min_length=1)
    response_template: str | None = _option(
        None,
        "A JSON file, in transformers' format, that says how the model writes reasoning and tool calls.",
        min_length=1,
    )
    config_overrides: Mapping[str, Any] | None = _option(
        None, 'JSON to merge into the config.json of the model, as in {"rope_scaling": ...}.'
    )
    tp: int = _option(1, "How many ranks the model is split over, up to its number of query heads.", ge=1)
    replicas: int = _option(1, "How many groups of tp ranks serve, behind one address.", ge=1, le=4096)
    cpus_per_rank: int | None = _option(
        None, "Cores for each rank.", "an equal share of this machine's, or of half a cluster's free ones", ge=1
    )
    device: Literal["auto", "cpu", "cuda"] = _option(
        "auto", "auto takes GPUs if the cluster has any. cuda covers ROCm."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option(
        "auto",
        "The type of the weights and the cache. auto is the checkpoint's, but on a CPU float16 becomes float32, or "
        "bfloat16 if quantised.",
    )
    quantize: Literal["int8", "int4"] | None = _option(
        None, "Quantise the weights of a 16- or 32-bit checkpoint as they load.", "off"
    )
    cache_dtype: Literal["auto", "int8"] = _option(
        "auto", "The type of the cached keys and values. auto is dtype; int8 holds nearly twice the tokens of 16 bits."
    )
    speculate: Literal["auto", "off", "lookup", "mtp"] = _option(
        "auto", "What drafts tokens, which changes only the speed. auto takes draft_model, an MTP layer or look-up."
    )
    draft_model: str | None = _option(None, "A small model with the same tokeniser, to draft tokens.", min_length=1)
    adapters: dict[str, str] = field(
        default_factory=dict,
        metadata={
            "description": "LoRA adapters to load, each a name and PEFT's folder or a hub name.",
            "unset": "none",
        },
    )
    max_adapters: int = _option(8, "How many adapters a step may use. More take turns.", ge=1, le=256)
    ray_address: str | None = _option(
        None, "The Ray cluster to join.", "that of RAY_ADDRESS or of ray.init, else an embedded one"
    )
    attention: Literal["auto", "native", "triton", "flash_attention_2", "flash_attention_3", "sdpa", "eager"] = _option(
        "auto", "The attention kernels. auto takes the fastest that fit the device and the model."
    )
    scheduler: Literal["fifo", "prefill_first"] = _option(
        "fifo", "Which get a step's tokens first: decoding requests (fifo), or prompts that have begun."
    )
    max_context: int | None = _option(None, "The most tokens of a request, with its output.", "the model's", ge=2)
    max_batch_tokens: int | None = _option(
        None, "Tokens in a step.", "512 on CPUs; on GPUs, 2048 to 8192 by their memory", ge=1, le=1 << 16
    )
    max_batch_requests: int = _option(256, "Requests that run at once on a replica.", ge=1, le=1 << 16)
    max_queue: int = _option(16384, "Requests that may wait; more are refused.", ge=1)
    admission_margin: float = _option(0.02, "The share of pages that a new request must leave free.", ge=0, lt=1)
    cache_tokens: int | None = _option(None, "How many tokens the cache holds.", "from memory_fraction", ge=1)
    memory_fraction: float | None = _option(
        None, "The cache's share of the memory that the weights leave.", "0.5 on CPUs, 0.9 on GPUs", gt=0, le=1
    )
    page_size: int | None = _option(None, "Tokens in a cache page.", "what suits the kernels", ge=1, le=4096)
    prefix_cache: bool = _option(True, "Share and keep the pages of common prefixes.")
    swap_gib: float = _option(
        0, "GiB on each host for preempted requests' pages. Without it they are recomputed.", ge=0
    )
    exact: bool | None = _option(None, "Give the same bits in any batch and at any tp, or do not start.", "on for CPUs")
    cuda_graphs: bool | None = _option(None, "Replay steps from CUDA graphs.", "wherever that can be done")
    overlap: bool | None = _option(None, "Plan a step while the one before it runs.", "on for GPUs")
    compile: bool = _option(False, "Compile all of a step but attention with torch.compile.")
    trust_remote_code: bool = _option(False, "Run Python code that comes with the model.")
    logits_processors: tuple[str, ...] = _option((), "Import paths, as module:name, that requests may use.", "none")
    update_dir: str | None = _option(
        None,
        "Where the pool keeps its copy of updated weights. Every rank's node must see it at this path.",
        "the temporary folder",
        min_length=1,
    )
    placement_timeout: float = _option(300, "Seconds to wait for room on a Ray cluster.", gt=0, le=1e9)
    stall_timeout: float = _option(30, "Seconds without progress after which a group is replaced.", ge=0.5, le=1e6)
    max_restarts: int = _option(
        5, "Restarts in a row before the pool fails. Tracing a bad request may take more.", ge=0
    )

    @property
    def max_open_requests(self) -> int:
        return self.max_queue + self.max_batch_requests * self.replicas


OPTIONS = {option.name: option for option in fields(Options)}


def resolve_options(given: Mapping[str, Any], config_file: Path | None = None) -> Options:
    """A given value beats a variable, which beats the file. None counts as not given."""
    from pydantic import TypeAdapter, ValidationError  # It is imported late, since --help does without it.

    variables = {name: os.environ.get(f"SHARDSTEP_{name.upper()}") or None for name in OPTIONS}
    values, origins = {}, {}
    for source, origin in ((_read_file(config_file), f" in {config_file}"), (variables, None), (given, "")):
        for name, value in source.items():
            where = f" (from SHARDSTEP_{name.upper()})" if origin is None else origin
            if name not in OPTIONS:
                is_flag = name in _SERVER_FLAGS
                hint = " It is a flag of serve, not an option of a pool." if is_flag else suggestion(name, OPTIONS)
                raise InvalidOption(f"There is no option {name}{where}.{hint}")
            if value is not None:
                values[name], origins[name] = value, where
    values = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in values.items()}
    for name in ("logits_processors", "served_names"):
        if isinstance(text := values.get(name), str):
            values[name] = [item.strip() for item in text.split(",") if item.strip()]
    if "config_overrides" in values:
        values["config_overrides"] = _read_overrides(values["config_overrides"], origins["config_overrides"])
    if "adapters" in values:
        values["adapters"] = _read_adapters(values["adapters"], origins["adapters"])
    try:
        options = TypeAdapter(Options).validate_python(values)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        raise InvalidOption(f"Invalid {name}={brief(values[name])}{origins[name]}: {fault['msg']}.") from None
    _check_together(options)
    return options


def _read_overrides(given: object, where: str) -> Any:
    try:
        overrides = json.loads(given if isinstance(given, str) else json.dumps(given, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidOption(f"config_overrides{where} is not JSON: {describe(error)}.") from None
    if isinstance(overrides, dict) and (fixed := [key for key in _CHOOSING_FILES if key in overrides]):
        raise InvalidOption(f"config_overrides{where} cannot set {fixed[0]}, which decides what is loaded.")
    return None if overrides == {} else overrides


def _read_adapters(given: object, where: str) -> object:
    """Beside a mapping, it may be a list of NAME=PATH, or one text with commas between those."""
    if isinstance(given, Mapping):
        return {name: os.fspath(path) if isinstance(path, os.PathLike) else path for name, path in given.items()}
    items = [item.strip() for item in given.split(",") if item.strip()] if isinstance(given, str) else given
    adapters: dict[str, str] = {}
    for item in items if isinstance(items, list | tuple) else [items]:
        name, _, path = item.partition("=") if isinstance(item, str) else ("", "", "")
        if not path or name in adapters:
            fault = "repeats a name" if path else "is not NAME=PATH"
            raise InvalidOption(f"Invalid adapters{where}: {brief(item)} {fault}.")
        adapters[name] = path
    return adapters


def _check_together(options: Options) -> None:
    if "" in options.served_names:
        raise InvalidOption("A name in served_names is empty.")
    if options.exact and (options.compile or options.attention not in ("auto", "native", "triton")):
        rival = "compile=True" if options.compile else f"attention={options.attention}"
        raise InvalidOption(f"exact=True cannot hold with {rival}, whose order of summing changes with the batch.")
    if options.cuda_graphs and (options.device == "cpu" or options.attention in ("native", "sdpa", "eager")):
        raise InvalidOption("cuda_graphs=True cannot hold: it needs a GPU, and the Triton or flash-attn kernels.")


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(name, list(known), n=1))


def read_text(path: Path, kind: str) -> str:
    """The file is in UTF-8, or in UTF-16 if its byte order mark says so."""
    try:
        data = path.read_bytes()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except (OSError, ValueError) as error:
        raise InvalidOption(f"Cannot read the {kind} {path}: {describe(error)}") from None


def _read_file(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise InvalidOption(f"The config file {path} must end in .toml, .yaml or .yml.")
    text = read_text(path, "config file")
    try:
        pairs = tomllib.loads(text).items() if path.suffix.lower() == ".toml" else _read_yaml(text)
        names = Counter(name.replace("-", "_") for name, _ in pairs)
        if repeated := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"it sets {repeated[0]} twice.")
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise InvalidOption(f"Cannot read the config file {path}: {describe(error)}") from None
    return {name.replace("-", "_"): value for name, value in pairs}


class _JsonLoader(yaml.SafeLoader):
    """Reads 1e6 as a number, as JSON does. YAML 1.1 takes it for text."""


_JsonLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"-?\d+(\.\d*)?[eE][-+]?\d+$"), "-0123456789")


def _read_yaml(text: str) -> list[tuple[str, Any]]:
    """Values stay text, except in `config_overrides`. YAML's own guesses would make 1.1 of the revision 1.10."""
    root, loader = yaml.compose(text, _JsonLoader), yaml.BaseLoader("")
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise ValueError("it must map option names to values.")
    pairs = []
    for key, node in root.value if root else ():
        name = str(loader.construct_object(key))
        is_typed = node.tag.endswith(":null") or name.replace("-", "_") == "config_overrides"
        pairs.append((name, (_JsonLoader("") if is_typed else loader).construct_object(node, True)))
    return pairs
