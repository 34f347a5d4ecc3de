"""The formats that are read. A new one adds a line to each table."""

from collections.abc import Callable

from shardstep.engine.formats import auto_round, awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from shardstep.engine.formats.settings import Settings
from shardstep.engine.formats.tensors import StoredTensors
from shardstep.engine.kernels.quantized import Quantized
from shardstep.engine.spec.quantization import Quantization, Scheme

METHODS: dict[str, Callable[[Settings], Quantization | None]] = {
    "fp8": fp8.describe,
    "fbgemm_fp8": fp8.describe,
    "compressed-tensors": compressed_tensors.describe,
    "gptq": gptq.describe,
    "awq": awq.describe,
    "auto-round": auto_round.describe,
    "mxfp4": mxfp4.describe,
    "modelopt": modelopt.describe,
    "modelopt_fp8": modelopt.describe,
    "modelopt_fp4": modelopt.describe,
    "modelopt_mixed": modelopt.describe,
}
"""By `quant_method`."""

LAYOUTS: dict[str, Callable[[StoredTensors, Scheme], Quantized]] = {
    "fp8": fp8.read,
    "bytes": compressed_tensors.read_bytes,
    "words": compressed_tensors.read_words,
    "nvfp4": compressed_tensors.read_fp4,
    "mxfp4_rows": compressed_tensors.read_fp4,
    "gptq": gptq.read,
    "gptq_v2": gptq.read,
    "awq": awq.read,
    "mxfp4": mxfp4.read,
    "modelopt_nvfp4": modelopt.read_nvfp4,
}
"""By `Scheme.layout`."""
