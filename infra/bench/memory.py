"""What the largest rank holds at each TP size, by its own count and by the operating system's."""

import argparse

import psutil

from shardstep import Pool, Sampling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tp", type=int, nargs="+", default=[1, 2, 3, 4])
    parser.add_argument("--cache-tokens", type=int, default=16384)
    args = parser.parse_args()
    print("| `tp` | Weights | Cache | Resident at start | Resident with the cache full |\n|---|---|---|---|---|")
    for tp in args.tp:
        with Pool(args.model, tp=tp, cache_tokens=args.cache_tokens) as pool:
            workers = pool.status().workers
            sizes = [max(worker.weight_bytes for worker in workers), max(worker.cache_bytes for worker in workers)]
            for prompts in ([], [[first] * 128 for first in range(args.cache_tokens // 128)]):
                pool.generate(prompts, Sampling(max_tokens=1))
                sizes.append(max(psutil.Process(worker.pid).memory_info().rss for worker in workers))
        print(f"| {tp} | {' | '.join(f'{size / 2**20:.0f}' for size in sizes)} |")


if __name__ == "__main__":
    main()
