"""Where a workload's time goes on a CPU, op by op, beside the time that the machine's limits allow each op.

An op's limit is the longer of two times: its arithmetic at the peak rate, and one read of its weights, or of its
sequences' keys and values.
"""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from limit import measure_machine
from shardstep import Pool, Sampling
from shardstep.cluster.launch.ray import group
from shardstep.cluster.launch.ray.actor import RankActor
from workloads import build_workloads

_ROW_RANGES = ((1, "1"), (8, "2 to 8"), (64, "9 to 64"), (1 << 30, "over 64"))


def count_work(op, rows: int, segments) -> tuple[str, float, float]:
    """The op's name, its arithmetic operations and the bytes that it must read."""
    from shardstep.engine.kernels.native.library import ffi

    kind, args = ffi.typeof(op.args).item.cname, op.args
    if kind == "Linear":
        matrix = args.matrix
        width = matrix.width * (1 + matrix.is_gated)
        return f"matmul {matrix.depth} x {width}", 2 * rows * width * matrix.depth, op._fields["matrix"]["words"].nbytes
    if kind == "Attention":
        ends = [segment.start + len(segment.token_ids) for segment in segments]
        pairs = sum((end + each.start + 1) * len(each.token_ids) / 2 for end, each in zip(ends, segments, strict=True))
        token_bytes = 4 * args.num_kv_heads * (args.key_words + args.value_words) / args.page_size
        return "attention", 2 * pairs * args.num_heads * (args.head_size + args.value_size), sum(ends) * token_bytes
    return "other ops", 0, 0


class ProfiledActor(RankActor):
    """Runs each op by itself. For each, it notes the name, the step's rows, the seconds, the operations and bytes."""

    path: str

    def load(self, config, rendezvous):
        from shardstep.engine.kernels.native.library import NativeOp

        def fuse(ops):
            def run(rows: int) -> None:
                times = [clock()]
                for op in ops:
                    op(rows)
                    times.append(clock())
                self.calls.append((ops, rows, self.segments, times))

            return run

        self.calls, self.segments, NativeOp.fuse, clock = [], [], fuse, time.monotonic
        return super().load(config, rendezvous)

    def run(self) -> int:
        launch = self._session.runner.launch

        def noted_launch(plan):
            self.segments = plan.segments
            return launch(plan)

        self._session.runner.launch = noted_launch
        try:
            return super().run()
        finally:
            with open(self.path, "w") as file:
                for ops, rows, segments, times in self.calls:
                    work = [count_work(op, rows, segments) for op in ops]
                    print(json.dumps([rows, times, work]), file=file)


def print_profile(calls: list, began: float, ended: float, peak: float, bandwidth: float) -> None:
    spent, allowed = defaultdict(float), defaultdict(float)
    for rows, times, work in calls:
        for (name, operations, num_bytes), start, end in zip(work, times, times[1:], strict=False):
            if began < start < ended:
                key = name, next(title for most, title in _ROW_RANGES if rows <= most) if operations else ""
                spent[key] += end - start
                allowed[key] += max(operations / peak, num_bytes / bandwidth)
    spent["outside the kernels", ""] = ended - began - sum(spent.values())
    print("| Op | Rows | Share of the time | Share of its limit |\n|---|---|---|---|")
    for key in sorted(spent, key=spent.get, reverse=True):
        if (share := spent[key] / (ended - began)) >= 0.005:
            print(f"| {' | '.join(key)} | {share:.1%} | {f'{allowed[key] / spent[key]:.0%}' if allowed[key] else ''} |")
    print(f"| all, in {ended - began:.2f} s | | 100% | {sum(allowed.values()) / (ended - began):.0%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("examples", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--quantize", choices=["int8", "int4"], help="its arithmetic is held to the rate of floats")
    parser.add_argument("--only", nargs="+", default=["single", "chat", "fewshot", "long"])
    args, spans = parser.parse_args(), {}
    workloads, machine = build_workloads(args.model, args.questions, args.examples), measure_machine()
    with tempfile.NamedTemporaryFile() as notes:
        group.RankActor = type("ProfiledActor", (ProfiledActor,), {"path": notes.name})
        with Pool(args.model, speculate="off", quantize=args.quantize) as pool:
            for name in ("warmup", *args.only):
                rules = [Sampling(temperature=0, ignore_eos=True, max_tokens=r["max_tokens"]) for r in workloads[name]]
                began = time.monotonic()
                pool.generate([request["prompt"] for request in workloads[name]], rules)
                spans[name] = began, time.monotonic()
        calls = list(map(json.loads, notes))
    print(machine)
    for name in args.only:
        print(f"\n`{name}`\n")
        peak = machine["bf16_gflops"] or machine["fp32_gflops"]
        print_profile(calls, *spans[name], peak * 1e9, machine["read_gb_per_s"] * 1e9)


if __name__ == "__main__":
    main()
