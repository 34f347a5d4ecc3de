"""Run the workloads through `Pool` and through its peers, in turns, and print the median output tokens a second.

Each run starts a fresh engine, so that no prefix cache remembers a prompt. docs/performance.md has the set-up.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tomllib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engines import RESULT_MARK
from workloads import NAMES, Requests, build_workloads

OURS = "Shardstep"
_QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}

Rates = dict[str, dict[str, list[float]]]
"""By entrant's name, then by workload."""


@dataclass(frozen=True)
class Entrant:
    """One `[[peer]]` of the peers file. Several may share a name, to vary an engine's settings by workload."""

    name: str
    engine: str
    python: str = sys.executable
    workloads: tuple[str, ...] = NAMES
    repeats: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)


def run(entrant: Entrant, model: str, workloads: dict[str, Requests]) -> list[tuple[str, float]]:
    chosen = {name: requests for name, requests in workloads.items() if name in ("warmup", *entrant.workloads)}
    if len(chosen) == 1:
        return []
    job = json.dumps({"engine": entrant.engine, "settings": {"model": model, **entrant.settings}, "workloads": chosen})
    command = [entrant.python, str(Path(__file__).with_name("engines.py"))]
    done = subprocess.run(command, input=job, capture_output=True, text=True, env=os.environ | _QUIET, check=False)
    if done.returncode:
        raise SystemExit(f"{entrant.name} failed:\n{done.stderr[-2000:]}")
    lines = [line for line in done.stdout.splitlines() if line.startswith(RESULT_MARK)]
    return [tuple(json.loads(line.removeprefix(RESULT_MARK))) for line in lines]


def print_table(rates: Rates, workloads: list[str], peers: set[str]) -> None:
    def print_row(title: str, cells: list[str]) -> None:
        print(f"| {title} | {' | '.join(cells)} |")

    def cell(runs: list[float]) -> str:
        spread = f" ({min(runs):.0f}-{max(runs):.0f})" if len(runs) > 1 else ""
        return f"{statistics.median(runs):.0f}{spread}" if runs else ""

    def ratio(workload: str) -> str:
        others = [statistics.median(rates[name][workload]) for name in peers if rates[name][workload]]
        return f"{statistics.median(rates[OURS][workload]) / max(others):.2f}" if others else ""

    print_row("Engine", [f"`{workload}`" for workload in workloads])
    print_row("---", ["---"] * len(workloads))
    for name, runs in rates.items():
        print_row(name, [cell(runs[workload]) for workload in workloads])
    print_row(f"{OURS} over the best peer", [ratio(workload) for workload in workloads])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON Lines with question and answer: 105 rows or more")
    parser.add_argument("examples", type=Path, help="the same, for the five worked examples")
    parser.add_argument("--peers", type=Path, help="a TOML file like peers.toml; without it, only Shardstep runs")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", nargs="+", choices=NAMES, default=list(NAMES))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--first-row", type=int, default=0)
    args = parser.parse_args()
    built = build_workloads(args.model, args.questions, args.examples, args.first_row)
    workloads = {name: built[name] for name in ("warmup", *args.only)}
    peers = [Entrant(**peer) for peer in tomllib.loads(args.peers.read_text())["peer"]] if args.peers else []
    rates: Rates = defaultdict(lambda: defaultdict(list))
    for repeat in range(args.repeats):
        for entrant in (Entrant(OURS, "shardstep"), *peers):
            for workload, rate in (
                run(entrant, args.model, workloads) if repeat < (entrant.repeats or args.repeats) else ()
            ):
                print(f"run {repeat + 1}: {entrant.name}, {workload}: {rate:.1f}", file=sys.stderr)
                rates[entrant.name][workload].append(rate)
    print_table(rates, args.only, {peer.name for peer in peers if peer.engine != "shardstep"})


if __name__ == "__main__":
    main()
