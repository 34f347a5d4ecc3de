"""Run the workloads through `Pool` and through its peers, in turns, print the medians and draw them.

Each run starts a fresh engine, so that no prefix cache remembers an earlier run.
docs/performance.md has the set-up.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tomllib
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from chart import draw
from engines import ENGINES, RESULT_MARK
from limit import find_limit, measure_machine
from workloads import NAMES, Requests, build_workloads, with_arrivals

OURS = "Shardstep"
_QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}

WORKLOADS = (*NAMES, "long", "poisson")
_POISSON_LOAD = 0.8

Figures = dict[str, dict[str, list[float]]]
"""By entrant's name, then by figure. Those in NAMES are output tokens a second; the others, milliseconds."""


@dataclass(frozen=True)
class Entrant:
    """One `[[peer]]` of the peers file. Several may share a name, to vary an engine's settings by workload."""

    name: str
    engine: str
    python: str = sys.executable
    workloads: tuple[str, ...] = WORKLOADS
    repeats: int | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    without_bf16: dict[str, Any] = field(default_factory=dict)
    """Further settings for a bf16 model on a CPU that has no instructions for it."""
    quantize: str | None = None
    """The value of `--quantize` under which it runs, and whose figures it is compared with."""


VARIANTS = {
    "tp": Entrant("Shardstep, tp=2", "shardstep", workloads=("single", "chat"), settings={"tp": 2}),
    "grpc": Entrant("Shardstep over gRPC", "shardstep", workloads=("chat",), settings={"over_grpc": True}),
    "sampling": Entrant(
        "Shardstep, sampling",
        "shardstep",
        workloads=("single", "chat"),
        settings={"sampling": {"temperature": 0.8, "top_p": 0.95}},
    ),
}


def ours_at(quantize: str) -> Entrant:
    return Entrant(f"{OURS} {quantize}", "shardstep", settings={"quantize": quantize}, quantize=quantize)


def choose_settings(entrant: Entrant, model: str, dtype: str, has_bf16: bool) -> dict[str, Any]:
    settings = {"model": model, "dtype": dtype, **entrant.settings}
    if dtype == "bfloat16" and not has_bf16:
        settings |= entrant.without_bf16
    return settings | {"model": settings["model"].replace("NAME", Path(model).name)}


def run(entrant: Entrant, settings: dict[str, Any], workloads: dict[str, Requests]) -> list[tuple[str, float]]:
    chosen = {name: requests for name, requests in workloads.items() if name in ("warmup", *entrant.workloads)}
    if len(chosen) == 1:
        return []
    job = json.dumps({"engine": entrant.engine, "settings": settings, "workloads": chosen})
    command = [entrant.python, str(Path(__file__).with_name("engines.py"))]
    done = subprocess.run(command, input=job, capture_output=True, text=True, env=os.environ | _QUIET, check=False)
    if done.returncode:
        # A table without it would overstate the lead.
        raise SystemExit(f"{done.stderr[-2000:]}\n{entrant.name} failed, as above. Mend it, or leave it out.")
    lines = [line for line in done.stdout.splitlines() if line.startswith(RESULT_MARK)]
    return [tuple(json.loads(line.removeprefix(RESULT_MARK))) for line in lines]


def take_turns(
    entrants: list[Entrant], args: argparse.Namespace, workloads: dict[str, Requests], into: Figures
) -> list[dict[str, float]]:
    """Returns the machine's rates at the start of each round: on a shared host they change by the minute."""
    machines = []
    for repeat in range(args.repeats):
        machines.append(measure_machine())
        print(f"run {repeat + 1}: {machines[-1]}", file=sys.stderr)
        first = repeat * len(entrants) // args.repeats  # Nobody always runs first, or last.
        for entrant in entrants[first:] + entrants[:first]:
            settings = choose_settings(entrant, args.model, args.dtype, machines[-1]["bf16_gflops"] > 0)
            for name, value in run(entrant, settings, workloads) if repeat < (entrant.repeats or args.repeats) else ():
                print(f"run {repeat + 1}: {entrant.name}, {name}: {value:.1f}", file=sys.stderr)
                into[entrant.name].setdefault(name, []).append(value)
    return machines


def medians_of(figures: Figures) -> dict[str, dict[str, float]]:
    return {name: {each: statistics.median(runs) for each, runs in own.items()} for name, own in figures.items()}


def print_table(figures: Figures, ours: list[Entrant], peers: list[Entrant], limits: dict[str, float]) -> None:
    columns, medians = list(figures[OURS]), medians_of(figures)

    def print_row(title: str, cells: dict[str, str]) -> None:
        print(f"| {title} | {' | '.join(cells.get(column, '') for column in columns)} |")

    def cell(runs: list[float]) -> str:
        return f"{statistics.median(runs):,.0f}" + (f" ({min(runs):,.0f}-{max(runs):,.0f})" if len(runs) > 1 else "")

    def lead(own: str, rivals: set[str], column: str) -> str:
        ratios = [medians[own][column] / medians[name][column] for name in rivals if column in medians.get(name, ())]
        return f"{min(ratios) if column in NAMES else 1 / max(ratios):.2f}" if ratios else ""

    def print_lead(own: str, title: str, rivals: set[str]) -> None:
        if rivals:
            print_row(f"{own}'s lead over {title}", {column: lead(own, rivals, column) for column in columns})

    print_row("Engine", {column: f"`{column}`" if column in NAMES else f"{column}, ms" for column in columns})
    print_row("---", dict.fromkeys(columns, "---"))
    for name, own in figures.items():
        print_row(name, {column: cell(runs) for column, runs in own.items()})
    for own in ours:
        print_lead(own.name, "its unquantised speed", {OURS} - {own.name})
        print_lead(own.name, "the best peer", {peer.name for peer in peers if peer.quantize == own.quantize})
    print_row(
        "The limit, and Shardstep's share", {n: f"{v:,.0f}: {medians[OURS][n] / v:.0%}" for n, v in limits.items()}
    )


def read_peers(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Entrant]:
    """Also refuses what would otherwise fail only after minutes."""
    for path in filter(None, (args.questions, args.examples, args.peers)):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    peers = [Entrant(**peer) for peer in tomllib.loads(args.peers.read_text())["peer"]] if args.peers else []
    peers = [peer for peer in peers if peer.quantize in (args.quantize or [None]) and peer.engine in args.engines]
    for peer in peers:
        model = choose_settings(peer, args.model, args.dtype, has_bf16=True)["model"]
        if peer.quantize and not Path(model).exists():
            parser.error(f"{peer.name} is not set up in this folder: there is no {model}")
        for program in (peer.python, peer.settings.get("server", peer.python)):
            if not shutil.which(program):
                parser.error(f"{peer.name} is not set up in this folder: there is no {program}")
    if min(args.repeats, args.chats) < 1:
        parser.error("--repeats and --chats must be 1 or more")
    if "poisson" in args.only and args.quantize:
        parser.error("poisson does not run with --quantize: choose other workloads with --only")
    if "poisson" in args.only and "chat" not in args.only:
        parser.error("poisson needs chat, which sets its pace")
    return peers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path, help="JSON Lines with question and answer: 169 rows or more")
    parser.add_argument("examples", type=Path, help="the same, for the five worked examples")
    parser.add_argument("--peers", type=Path, help="a TOML file like peers.toml; without it, only Shardstep runs")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[], help="further ways to run Shardstep")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), help="run only these peers")
    parser.add_argument(
        "--quantize",
        nargs="+",
        choices=["int8", "int4"],
        default=[],
        help="add these formats, and run only their peers",
    )
    parser.add_argument("--chats", type=int, default=64, help="run only the first so many requests of chat")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--first-row", type=int, default=0)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    args = parser.parse_args()
    peers = read_peers(parser, args)
    built = build_workloads(args.model, args.questions, args.examples, args.first_row)
    built["chat"] = built["chat"][: args.chats]
    ours, figures = [Entrant(OURS, "shardstep"), *map(ours_at, args.quantize)], defaultdict(dict)
    at_once = {name: built[name] for name in ("warmup", *args.only) if name != "poisson"}
    machines = take_turns([*ours, *map(VARIANTS.get, args.variants), *peers], args, at_once, figures)
    medians, names = medians_of(figures), list(dict.fromkeys(peer.name for peer in peers))
    if "poisson" in args.only and (
        capacities := [(medians[n]["chat"], n) for n in names if "chat" in medians.get(n, ())]
    ):
        capacity, best = max(capacities)
        timed = {"warmup": built["warmup"], "poisson": with_arrivals(built["poisson"], _POISSON_LOAD * capacity)}
        take_turns([*ours, *(peer for peer in peers if peer.name == best)], args, timed, figures)
    elif "poisson" in args.only:
        print("poisson is left out: no peer ran chat, which sets its pace.", file=sys.stderr)
    machine = {name: statistics.median_high(each[name] for each in machines) for name in machines[0]}
    rated = [name for name in NAMES if name in medians[OURS]]
    print(f"{args.model} in {args.dtype}, with {len(built['chat'])} chats, on {machine}\n")
    print_table(
        figures, ours, peers, {name: find_limit(args.model, args.dtype, built[name], machine) for name in rated}
    )
    print()
    for peer in peers:
        print(f"{peer.name}: {choose_settings(peer, args.model, args.dtype, machine['bf16_gflops'] > 0)}")
    if args.chart:
        title = f"Output tokens a second: {Path(args.model).name} on {machine['threads']} cores"
        drawn = {
            name: medians[name]
            for name in (*(own.name for own in ours), *names)
            if medians.get(name, {}).keys() & rated
        }
        args.chart.write_text(draw(title, drawn, rated))


if __name__ == "__main__":
    main()
