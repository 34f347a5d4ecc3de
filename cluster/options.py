"""The options of a pool: one list, for keywords, flags, SHARDSTEP_* variables and config files."""

import os
import tomllib
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from shardstep.cluster.api.errors import InvalidOption, brief, describe

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    model: str | None = Field(None, min_length=1, description="A name on the Hugging Face hub, or a folder.")
    revision: str | None = Field(None, description="A branch, tag or commit of the model on the hub.")
    tp: int = Field(1, ge=1, description="How many ranks the model is split over.")
    device: Literal["auto", "cpu"] = Field("auto", description="Where the ranks compute.")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = Field(
        "auto", description="Of weights and cache. auto is bfloat16 for a bfloat16 checkpoint, else float32."
    )
    ray_address: str | None = Field(
        None, description="The Ray cluster to join. Default: that of RAY_ADDRESS or of ray.init, else an embedded one."
    )
    attention: Literal["auto", "native", "sdpa", "eager"] = Field(
        "auto", description="The kernels: our own compiled ones, or plain torch with either kind of attention."
    )
    scheduler: Literal["fifo", "prefill_first"] = Field(
        "fifo", description="Who gets a step's tokens first: decoding requests (fifo), or prompts that have begun."
    )
    max_context: int | None = Field(None, ge=2, description="Prompt and output tokens a request. Default: the model's.")
    max_batch_tokens: int = Field(512, ge=1, le=1 << 16, description="Tokens a step.")
    max_batch_requests: int = Field(256, ge=1, le=1 << 16, description="Requests that run at once.")
    max_queue: int = Field(16384, ge=1, description="Requests that may wait; more are refused.")
    admission_margin: float = Field(
        0.02, ge=0, lt=1, description="The share of pages that a new request must leave free."
    )
    cache_tokens: int | None = Field(None, ge=1, description="Room in the cache. Default: from memory_fraction.")
    memory_fraction: float = Field(
        0.5, gt=0, le=1, description="The cache's share of the memory that the weights leave."
    )
    page_size: int | None = Field(None, ge=1, le=4096, description="Tokens a page. Default: 8 or 16, to suit the CPU.")
    prefix_cache: bool = Field(True, description="Share and keep the pages of common prefixes.")
    swap_gib: float = Field(
        0, ge=0, description="Memory a host for preempted requests' pages; else they are recomputed."
    )
    exact: bool | None = Field(None, description="True refuses to start unless results are bit-identical in any batch.")
    trust_remote_code: bool = Field(False, description="Run Python code that comes with the model.")
    logits_processors: tuple[str, ...] = Field((), description="Import paths, as module:name, that requests may use.")
    placement_timeout: float = Field(300, gt=0, le=1e9, description="Seconds to wait for room on a Ray cluster.")

    @field_validator("model", mode="before")
    @classmethod
    def _accept_path(cls, value: object) -> object:
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    @field_validator("logits_processors", mode="before")
    @classmethod
    def _accept_commas(cls, value: object) -> object:
        return [path.strip() for path in value.split(",") if path.strip()] if isinstance(value, str) else value


def resolve_options(given: Mapping[str, Any], config_file: Path | None = None) -> Options:
    """What is given beats a variable, which beats the file. None counts as not given."""
    variables = {name: os.environ.get(f"SHARDSTEP_{name.upper()}") or None for name in Options.model_fields}
    values, origins = {}, {}
    for source, origin in ((_read_file(config_file), f" in {config_file}"), (variables, None), (given, "")):
        for name, value in source.items():
            where = f" (from SHARDSTEP_{name.upper()})" if origin is None else origin
            if name not in Options.model_fields:
                raise InvalidOption(f"There is no option {name}{where}.{suggestion(name, Options.model_fields)}")
            if value is not None:
                values[name], origins[name] = value, where
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        raise InvalidOption(f"Invalid {name}={brief(values[name])}{origins[name]}: {fault['msg']}.") from None


def suggestion(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(name, list(known), n=1))


def _read_file(path: Path | None) -> dict[str, Any]:
    if path is None:
        return {}
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise InvalidOption(f"The config file {path} must end in .toml, .yaml or .yml.")
    try:
        data = path.read_bytes()
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        content = tomllib.loads(text) if path.suffix.lower() == ".toml" else yaml.safe_load(text) or {}
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise InvalidOption(f"Cannot read the config file {path}: {describe(error)}") from None
    if not isinstance(content, dict):
        raise InvalidOption(f"The config file {path} must map option names to values.")
    return {str(name).replace("-", "_"): value for name, value in content.items()}
