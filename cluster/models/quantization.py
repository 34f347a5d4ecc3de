"""Where a model says that it is quantised."""

from typing import Any

from shardstep.cluster.api.errors import ShardstepError
from shardstep.cluster.models.files import ModelFiles
from shardstep.cluster.models.layout import MODELOPT_CONFIG
from shardstep.engine.errors import EngineError
from shardstep.engine.formats.registry import METHODS
from shardstep.engine.formats.settings import Settings
from shardstep.engine.spec.quantization import Quantization

_ROTATIONS = ("rotation_config", "hadamard_config", "spinquant_config")  # AutoRound may add these to any method.


def describe_quantization(files: ModelFiles, config: Any) -> Quantization | None:
    key = "quantization_config"
    stated = [(key, getattr(each, key, None)) for each in (config, config.get_text_config())]
    early = getattr(config, "compression_config", None)  # Where compressed-tensors first kept its settings.
    if isinstance(early, dict) and "quant_method" in early:
        stated.append(("compression_config", early))
    try:
        settings = next((Settings(key, values) for key, values in stated if values), None)
        if (settings is None or "quant_method" not in settings) and (beside := files.read_json(MODELOPT_CONFIG)):
            return METHODS["modelopt"](Settings(MODELOPT_CONFIG, beside))
        if settings is None:
            return None
        settings.forbid(*_ROTATIONS)
        if "quant_method" not in settings:
            settings.forbid("load_in_4bit", "load_in_8bit")
        method = settings.choose("quant_method", METHODS, "modelopt" if "quant_algo" in settings else None)
        return METHODS[method](settings)
    except EngineError as error:
        raise ShardstepError(f"{files.name} is quantised in a way that is not supported: {error}") from None
