"""How far quantised weights or a quantised cache move a model's predictions on a text file.

    infra/bench/quality.py MODEL TEXT quantize=int8 quantize=int4 cache_dtype=int8 quantize=int4,cache_dtype=int8

For each set of options it prints the bytes of the matrices, the mean KL divergence from the model without them, and the
share of positions at which both have the same likeliest token. One rank runs in this process. The text is cut into
chunks, and `--skip 256` scores the same tokens of them as `llama-perplexity --kl-divergence` does.

In place of options, name a file that llama-quantize made from the output of to_gguf.py, to measure its weights.
"""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer

from shardstep.cluster.api.options import resolve_options
from shardstep.cluster.models.resolve import resolve_model
from shardstep.cluster.startup import group_config
from shardstep.engine.cache.paged import lay_out_page
from shardstep.engine.collectives.interface import Solo
from shardstep.engine.core.limits import CacheShape
from shardstep.engine.kernels.interface import Batch, Sequences
from shardstep.engine.model.weights import WeightLoader
from shardstep.engine.spec.model import ModelSpec
from shardstep.engine.spec.sharding import Sharding
from shardstep.worker.config import RankPlacement
from shardstep.worker.shard import Shard


def load(model: str, settings: str, chunk_size: int) -> tuple[Shard, int]:
    """Returns the rank, and the bytes of its matrices."""
    gguf_path, settings = (settings, "quantize=int4") if settings.endswith(".gguf") else (None, settings)
    given = dict(setting.split("=") for setting in settings.split(",") if setting)
    options = resolve_options({"max_batch_tokens": chunk_size, **given})
    resolved = resolve_model(model, options)
    resolved.files.fetch_weights()
    config = replace(group_config(resolved, options, on_gpus=False), tp=1)
    shard = Shard(config, RankPlacement(0, "127.0.0.1", (0,), options.cpus_per_rank))
    if gguf_path is None:
        shard.load_weights(splits_rows=False)
        return shard, shard.backend.kernels.weight_bytes
    from gguf_weights import GgufWeights  # It needs the gguf package.

    assert isinstance(config.spec, ModelSpec)
    stored, sharding = GgufWeights(gguf_path, config.spec), Sharding(config.spec, 1)
    shard.weights = WeightLoader(shard.open_checkpoint(), sharding, 0, shard.backend.kernels, stored).load()
    return shard, stored.num_bytes


def predict(shard: Shard, chunks: Tensor, skip: int) -> Iterator[Tensor]:
    """Yields the logprobs of each chunk, from position `skip` up to its last token but one."""
    model, kernels, size = shard.make_model(Solo(shard.device)), shard.backend.kernels, chunks.shape[1]
    layout, num_pages = lay_out_page(model.layers, kernels, kernels.page_size), -(-size // kernels.page_size)
    windows = layout.layer_groups.windows
    shard.allocate_cache(layout, CacheShape(kernels.page_size, windows, num_pages * len(windows)))
    positions, pages = torch.arange(size).int(), torch.arange(num_pages * len(windows)).int()
    table_starts = pages[::num_pages, None].repeat(1, size)
    sequences = Sequences(torch.tensor([0, size]).int(), torch.tensor([1]).int(), size, is_decode=False)
    batch = Batch(positions.clone(), positions, table_starts, torch.ones_like(positions), pages, sequences)
    scored = positions[skip:-1]
    logits = torch.empty(len(scored), shard.config.spec.vocab_size)
    body, head = list(model.body(batch, shard.cache)), list(model.head(scored, logits))
    for chunk in chunks:
        batch.token_ids.copy_(chunk)
        for ops, rows in ((body, size), (head, len(scored))):
            for op in ops:
                op(rows)
        yield logits.log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("settings", nargs="+", help="pool options, as name=value with commas between")
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--skip", type=int, default=0, help="how many of each chunk's first predictions do not count")
    parser.add_argument("--chunk-size", type=int, default=512)
    args = parser.parse_args()
    ids = AutoTokenizer.from_pretrained(args.model)(args.text.read_text(encoding="utf-8"))["input_ids"]
    if len(ids) < (count := args.chunks * args.chunk_size):
        parser.error(f"The text has {len(ids):,} tokens, and the chunks need {count:,}.")
    chunks = torch.tensor(ids[:count]).view(args.chunks, -1)
    reference: list[Tensor] = []
    print(f"{'Options':36}{'MB':>8}{'KL':>10}{'Same top':>10}{'Perplexity':>12}{'Load, s':>9}")
    for settings in ("", *args.settings):
        began = time.perf_counter()
        shard, num_bytes = load(args.model, settings, args.chunk_size)
        seconds, megabytes = time.perf_counter() - began, num_bytes / 1e6
        found = list(predict(shard, chunks, args.skip))
        del shard
        reference = reference or found
        pairs = list(zip(reference, found, strict=True))
        divergence = torch.cat([(p.exp() * (p - q)).sum(1) for p, q in pairs]).mean()
        agreement = torch.cat([p.argmax(1) == q.argmax(1) for p, q in pairs]).float().mean()
        following = chunks[:, args.skip + 1 :, None]
        perplexity = torch.cat([q.gather(1, its) for q, its in zip(found, following, strict=True)]).mean().neg().exp()
        row = f"{megabytes:8.0f}{divergence:10.5f}{agreement:10.1%}{perplexity:12.3f}{seconds:9.1f}"
        print(f"{Path(settings).name or 'none':36}{row}", flush=True)


if __name__ == "__main__":
    main()
