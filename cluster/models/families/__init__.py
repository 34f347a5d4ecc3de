"""The families that our own decoder runs. Each is a function from a config to a spec, named after its `model_type`."""

from collections.abc import Callable

from shardstep.cluster.models.families import gemma, gpt, llama, moe, qwen
from shardstep.cluster.models.families.common import Config
from shardstep.engine.spec.model import ModelSpec

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    family.__name__: family for module in (gemma, gpt, llama, moe, qwen) for family in module.FAMILIES
}
