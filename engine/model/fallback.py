"""A transformers model whose attention calls are answered from the paged cache."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from shardstep.engine.cache.paged import PagedCache
from shardstep.engine.errors import EngineError
from shardstep.engine.kernels.interface import AttentionLayer, Batch, Kernels, Op
from shardstep.engine.model.checkpoint import Checkpoint
from shardstep.engine.spec.model import DType, FallbackSpec
from shardstep.engine.spec.overrides import merge_overrides
from shardstep.engine.system import progress

_NAME = "shardstep"
SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
"""Model types that transformers knows only by another name."""


def read_config(folder: str, trust_remote_code: bool, overrides: dict[str, Any] | None) -> Any:
    """The overrides go into the JSON, not onto the parsed config, so that what transformers derives follows them."""
    stored = transformers.PreTrainedConfig.get_config_dict(folder)[0]
    if known := SAME_ARCHITECTURE.get(str(stored.get("model_type"))):
        config = transformers.CONFIG_MAPPING[known].from_dict(stored | {"model_type": known}, name_or_path=folder)
    else:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    if not overrides:
        return config
    stored = config.get_config_dict(folder)[0] | {"model_type": config.model_type}
    return type(config).from_dict(merge_overrides(stored, overrides), name_or_path=folder)


def load_modules(spec: FallbackSpec, checkpoint: Checkpoint, dtype: DType, device: torch.device) -> Any:
    """Build the model from our checkpoint's tensors. Given the folder, transformers could choose other files."""
    transformers.logging.set_verbosity_error()
    config = read_config(spec.folder, spec.trust_remote_code, spec.config_overrides)
    config.return_dict = config.get_text_config().return_dict = True
    if spec.rope_parameters:
        config.get_text_config().rope_parameters = spec.rope_parameters
    outline = outline_modules(config, spec.trust_remote_code)
    model, report = type(outline).from_pretrained(
        None,
        config=outline.config,
        state_dict=checkpoint.read_all(),
        dtype=getattr(torch, dtype),
        attn_implementation="eager",
        experts_implementation="eager",  # The grouped kind takes only some sizes on a CPU.
        output_loading_info=True,
    )
    if missing := sorted(report["missing_keys"]):
        raise checkpoint.explain_missing(missing[0])
    # A tensor that needed no conversion is still a view of the mapped file, and would change with that file.
    for tensor in (*model.parameters(), *model.buffers()) if device.type == "cpu" else ():
        tensor.data = tensor.data.clone()
        progress.tick()
    return model.requires_grad_(False).to(device)


def outline_modules(config: Any, trust_remote_code: bool) -> Any:
    """Build the model on the meta device, where its weights take no memory."""
    with torch.device("meta"):
        auto_model: Any = transformers.AutoModelForCausalLM
        return auto_model.from_config(config, trust_remote_code=trust_remote_code, attn_implementation="eager")


class FallbackDecoder:
    """Runs a transformers model as a `PagedModel`.

    Attention layers are identified by the order in which they are called. One short forward pass finds their shapes and
    windows.
    """

    def __init__(self, model: Any, spec: FallbackSpec, kernels: Kernels[Any]) -> None:
        self.layers: list[AttentionLayer] = []
        self.vocabulary = [range(spec.vocab_size)]
        self._model = model
        self._kernels = kernels
        self._max_positions = spec.max_positions
        self._attend: Callable[..., Tensor] = self._survey
        self._wanted = torch.arange(1, device=kernels.device)
        self._logits = torch.empty(0)
        transformers.AttentionInterface.register(_NAME, lambda _, *args, **named: (self._attend(*args, **named), None))
        # In place of a mask, a layer is handed the rule that the model would have built the mask from.
        transformers.AttentionMaskInterface.register(_NAME, lambda *_, mask_function, **__: mask_function)
        model.set_attn_implementation(_NAME)
        model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: inputs[0][..., self._wanted, :])
        self._forward(torch.zeros(2, device=kernels.device), torch.arange(2, device=kernels.device))
        if not self.layers:
            raise EngineError("its layers do not use transformers' attention registry")

    def compile(self) -> None:
        """Compile the MLPs and the norms. The attention calls between them are not compiled."""
        for module in self._model.modules():
            if type(module).__name__.endswith(("MLP", "Norm")):
                module.compile(dynamic=True)

    def body(self, batch: Batch, cache: PagedCache) -> list[Op]:
        max_rows = len(batch.token_ids)
        buffers: dict[tuple[int, int], Tensor] = {}
        bound = []
        for index, layer in enumerate(self.layers):
            counts = enumerate((layer.num_heads + 2 * layer.num_kv_heads, layer.num_heads))
            widths = [(role, count * layer.head_size) for role, count in counts]
            qkv, out = (
                buffers.setdefault(key, torch.empty(max_rows, key[1], device=self._kernels.device)) for key in widths
            )
            bound.append((qkv, self._kernels.attention(qkv, layer, cache.view(index, batch), out), out))

        def run(rows: int) -> None:
            calls = iter(bound)

            def attend(q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object) -> Tensor:
                qkv, op, out = next(calls)
                size = max(q.shape[3], v.shape[3])  # Zeros pad whichever of the keys and values is shorter.
                heads = torch.cat([functional.pad(part[0], (0, size - part.shape[3])) for part in (q, k, v)])
                qkv[:rows] = heads.transpose(0, 1).flatten(1)
                op(rows)
                progress.tick()
                return out[:rows].view(1, rows, -1, size)[..., : v.shape[3]].to(q.dtype, copy=True).contiguous()

            self._attend = attend
            (self._wanted,) = torch.where(batch.wants_logits[:rows] != 0)
            self._forward(batch.token_ids[:rows], batch.positions[:rows])

        return [run]

    def head(self, indices: Tensor, logits: Tensor) -> list[Op]:
        def run(rows: int) -> None:
            logits[:rows] = self._logits[torch.searchsorted(self._wanted, indices[:rows].long())]

        return [run]

    def _forward(self, token_ids: Tensor, positions: Tensor) -> None:
        inputs = {"input_ids": token_ids[None].long(), "position_ids": positions[None].long()}
        self._logits = self._model(**inputs, use_cache=False).logits[0]

    def _survey(self, q: Tensor, k: Tensor, v: Tensor, attention_mask: object = None, **named: Any) -> Tensor:
        """Stands in for attention during the first forward pass, and records the layer that called it."""
        sinks = named.get("s_aux")
        layer = AttentionLayer(
            num_heads=q.shape[1],
            num_kv_heads=k.shape[1],
            head_size=max(q.shape[3], v.shape[3]),
            scale=named.get("scaling") or q.shape[3] ** -0.5,
            window=self._window_of(attention_mask) if callable(attention_mask) else named.get("sliding_window"),
            soft_cap=named.get("softcap"),
            sinks=None if sinks is None else sinks.detach().float().flatten(),
        )
        self.layers.append(layer)
        return q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])

    def _window_of(self, is_visible: Callable[..., Tensor]) -> int | None:
        keys = torch.arange(self._max_positions, device=self._kernels.device)
        zero = keys[0]
        window = int(is_visible(zero, zero, keys[-1], keys).sum())
        for query in (keys[0], keys[len(keys) // 2], keys[-2], keys[-1]):
            if not torch.equal(is_visible(zero, zero, query, keys), (keys <= query) & (keys > query - window)):
                raise EngineError("its attention mask is neither causal nor a sliding window")
        return window if window < len(keys) else None
