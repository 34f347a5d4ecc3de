"""What a family's checkpoints call their tensors."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class WeightNames:
    """The names of a checkpoint's tensors, without `.weight` or `.bias`. The defaults are Llama's.

    None means that the model has no such tensor. The names after `layer` are relative to a layer.
    """

    prefixes: tuple[str, ...] = ("model.",)
    """Prefixes that some checkpoints put before each name, and others leave out."""
    aliases: tuple[tuple[str, str], ...] = ()
    """Each is a part of a name as some checkpoints have it, and the same part as it is spelled here."""
    embedding: str = "embed_tokens"
    position_embedding: str | None = None
    layer_embedding_rows: int = 0
    """The stored rows of Gemma 4's embedding for each layer. Any past the vocabulary are unused."""
    final_norm: str = "norm"
    head: str = "lm_head"
    layer: str = "layers.{}."
    attention_norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """Three matrices, or one that holds all three."""
    query_key_norms: tuple[str, str] | None = None
    sinks: str | None = None
    attention_out: str = "self_attn.o_proj"
    after_attention_norm: str | None = None
    delta_net: str = "linear_attn."
    interleaves_delta_net: bool = False
    """Whether a DeltaNet's inputs are two matrices in the order of its key heads, and not four by their kind."""
    mlp_norm: str | None = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    """The gate and up projections, or one matrix that holds both, or the up projection of an MLP without a gate."""
    mlp_out: str = "mlp.down_proj"
    after_mlp_norm: str | None = None
    router: str = "mlp.gate"
    router_bias: str | None = None
    """A whole name. It is added to the experts' weights to choose among them, and does not weigh them."""
    expert_in: tuple[str, ...] = ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj")
    expert_out: str = "mlp.experts.{}.down_proj"
    """If the name has no `{}`, one tensor holds all experts as [expert, input, output], the gate's
    columns alternate with the up projection's, and the bias's name ends in `_bias`."""
    shared_expert: str = "mlp.shared_experts."
    """In a layer with experts, it goes before the MLP's `gate_proj`, `up_proj` and `down_proj`."""
    shared_expert_gate: str | None = None
    """One more score, whose sigmoid weighs the shared expert."""
    is_transposed: bool = False
    """Whether a layer's matrices are stored as [input, output]."""

    def respell(self, stored: str) -> str:
        """The name of a checkpoint's tensor, as it is spelled here."""
        name = stored.removeprefix(next((prefix for prefix in self.prefixes if stored.startswith(prefix)), ""))
        for theirs, ours in self.aliases:
            name = name.replace(theirs, ours)
        return name

    def spell_out(self, name: str) -> list[str]:
        """The whole names by which a config may know a module."""
        spellings = dict.fromkeys([name, *(name.replace(ours, theirs) for theirs, ours in self.aliases)])
        bare = [name] if name == self.head or name.startswith("mtp.") else []  # These lie beside the main model.
        return bare + [prefix + each for each in spellings for prefix in self.prefixes]

    def with_fused_experts(self) -> "WeightNames":
        """For a checkpoint with all of a layer's experts in two tensors, as transformers holds them in memory."""
        expert = self.expert_out.rpartition(".")[0]
        return replace(self, expert_in=(f"{expert}.gate_up_proj",), expert_out=f"{expert}.down_proj")
