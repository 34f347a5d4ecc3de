"""Which of a model's files are loaded, as the folder's writer meant."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import Any

from shardstep.cluster.api.errors import ShardstepError, brief, describe

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
MODELOPT_CONFIG = "hf_quant_config.json"
_RAW_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "*.model", "*.tiktoken")
"""transformers builds a tokeniser from these only where there is no tokenizer.json. A model's code may do so anyway."""
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "*.model")
ESSENTIALS = (
    *("config.json", "generation_config.json", MODELOPT_CONFIG),
    *("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"),
)
"""Where a repository has one of these, the model would answer differently without it."""
DESCRIPTIONS = (
    *ESSENTIALS,
    *_RAW_VOCABULARIES,
    *("tekken.json", "special_tokens_map.json", "added_tokens.json"),
    "additional_chat_templates/*.jinja",
    *("config.[0-9]*.json", "tokenizer.[0-9]*.json"),  # For certain versions of transformers.
)
"""What may be read for a config and a tokeniser."""

_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf", ".onnx", ".h5", ".msgpack", ".safetensors")
_TRAINING_STATE = ("training_args", "optimizer", "scheduler", "rng_state", "scaler")


@dataclass(frozen=True)
class FileLayout:
    """Names are relative to the model's folder."""

    descriptions: tuple[str, ...]
    """The config, the tokeniser, the templates, and the index if it is used."""
    code: tuple[str, ...]
    weights: tuple[str, ...]
    index: dict[str, int]
    """Which of `weights` has each tensor. Empty for a single file."""


def read_json(path: Path) -> dict[str, Any]:
    """Returns an empty object if there is no such file."""
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise ShardstepError(f"Cannot read {path}: {describe(error)}") from error
    if not isinstance(content, dict):
        raise ShardstepError(f"{path} does not hold a JSON object.")
    return content


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) and name.count("/") == pattern.count("/") for pattern in patterns)


def read_layout(folder: Path, names: Collection[str], with_code: bool) -> FileLayout:
    """`names` are all the model's files. Those of a model on the hub need not have been fetched."""
    descriptions = [name for name in sorted(names) if matches(name, DESCRIPTIONS) and (folder / name).is_file()]
    code = _find_code(folder) if with_code else ()
    if "tokenizer.json" in descriptions and not code:
        descriptions = [name for name in descriptions if not matches(name, _RAW_VOCABULARIES)]
    stated = read_json(folder / "config.json").get("transformers_weights")
    entry = _inside(stated, folder / "config.json") if stated else _choose_entry(folder, names)
    if not entry.endswith(".json"):
        return FileLayout(tuple(descriptions), code, (entry,), {})
    tensor_files = _read_index(folder / entry)
    numbers = {file: number for number, file in enumerate(sorted(set(tensor_files.values())))}
    index = {tensor: numbers[file] for tensor, file in tensor_files.items()}
    return FileLayout((*descriptions, entry), code, tuple(numbers), index)


def refuse_adapter(model: str, names: Collection[str]) -> None:
    if "adapter_config.json" in names and any(name.startswith("adapter_model.") for name in names):
        raise ShardstepError(
            f"{model} holds a PEFT adapter (adapter_config.json). Give it to a pool on its base model with --adapter "
            "NAME=PATH or load_adapter(), or merge it with merge_and_unload() and save the result in a new folder. To "
            "serve any other weights there without it, use a folder that lacks the adapter_* files."
        )


def refuse_two_checkpoints(folder: Path, layout: FileLayout, names: Collection[str]) -> None:
    """`save_pretrained` leaves an old model.safetensors beside new shards, and transformers then loads the old one."""
    if layout.weights == (SINGLE,) and (shards := _find_shards(folder, names)) and SINGLE not in shards:
        raise ShardstepError(
            f"{folder} holds two checkpoints: {SINGLE}, and the shards that {INDEX} lists. Remove {SINGLE} or the "
            "index, whichever is out of date."
        )


def find_other_weights(names: Collection[str]) -> list[str]:
    """The files that look like weights, in any format."""
    return sorted(name for name in names if name.endswith(_OTHER_FORMATS) and not name.startswith(_TRAINING_STATE))


def _choose_entry(folder: Path, names: Collection[str]) -> str:
    """An index is stale beside a single file, unless it lists that file as one of several."""
    if SINGLE not in names:
        return INDEX if INDEX in names else SINGLE
    return INDEX if {SINGLE} < _find_shards(folder, names) else SINGLE


def _find_shards(folder: Path, names: Collection[str]) -> set[str]:
    """Empty unless there is a sound index, and every file that it lists is there."""
    try:
        shards = set(_read_index(folder / INDEX).values())
    except ShardstepError:
        return set()
    return shards if all(name in names or (folder / name).exists() for name in shards) else set()


def _read_index(path: Path) -> dict[str, str]:
    if not path.exists():
        raise ShardstepError(f"{path} is missing, and it would say which files hold the weights.")
    weight_map = read_json(path).get("weight_map")
    if not weight_map or not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise ShardstepError(f"{path} has no weight_map from the names of tensors to those of files.")
    files = {file: _inside(file, path) for file in set(weight_map.values())}
    return {tensor: files[file] for tensor, file in weight_map.items()}


def _inside(name: object, source: Path) -> str:
    if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
        raise ShardstepError(f"{source} names {brief(name)}, which is not a file inside the model's folder.")
    return str(PurePosixPath(name))


def _find_code(folder: Path) -> tuple[str, ...]:
    """The modules that the configs name, and those that these import."""
    references: list[Any] = []
    for config in ("config.json", "tokenizer_config.json"):
        auto_map = read_json(folder / config).get("auto_map") or {}
        for classes in auto_map.values() if isinstance(auto_map, dict) else [auto_map]:
            references += classes if isinstance(classes, list) else [classes]
    modules = {folder / f"{str(reference).rpartition('.')[0]}.py" for reference in references if reference}
    found = {module for module in modules if module.is_file()}
    if found:
        from transformers.dynamic_module_utils import get_relative_import_files  # It takes seconds to import.

        try:
            found |= {Path(path) for module in found for path in get_relative_import_files(module)}
        except (OSError, ValueError) as error:
            raise ShardstepError(f"Cannot read the code in {folder}: {describe(error)}") from error
    return tuple(sorted(str(path.relative_to(folder)) for path in found if path.is_relative_to(folder)))
