import pytest
import transformers

from shardstep.cluster.models.families.llama import llama
from shardstep.engine.errors import EngineError
from shardstep.engine.spec.sharding import Sharding
from shardstep.engine.spec.weight_bytes import count_weight_bytes

SPEC = llama(
    transformers.LlamaConfig(hidden_size=576, num_attention_heads=9, num_key_value_heads=3, num_hidden_layers=6)
)


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (12, 12), (15, 5), (8, 1), (32, 8)])
def test_every_tp_up_to_the_head_count_covers_each_head_and_id_once(heads, kv_heads):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "hidden_size": 8 * heads}
    spec = llama(transformers.LlamaConfig(**sizes, num_hidden_layers=6, vocab_size=50257))
    for tp in range(1, heads + 1):
        sharding = Sharding(spec, tp)
        assert [token_id for run in sharding.vocabulary for token_id in run] == list(range(50257))
        for layer in range(len(spec.layers)):
            shares = sharding.heads(layer)
            assert len(shares) == tp and all(share.queries for share in shares)
            assert [head for share in shares for head in share.queries] == list(range(heads))
            assert all({head * kv_heads // heads for head in share.queries} == set(share.kv) for share in shares)


def test_the_spare_kv_group_moves_from_layer_to_layer():
    sharding = Sharding(SPEC, 2)
    assert [[len(share.kv) for share in sharding.heads(layer)] for layer in range(3)] == [[2, 1], [1, 2], [2, 1]]
    assert count_weight_bytes(sharding, 0, "bfloat16") == count_weight_bytes(sharding, 1, "bfloat16")


def test_an_impossible_split_is_refused_with_the_sizes_that_work():
    with pytest.raises(EngineError, match=r"tp=10 .* from 1 to 9"):
        Sharding(SPEC, 10)
