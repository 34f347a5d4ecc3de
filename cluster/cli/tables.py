"""What the commands show people, as tables."""

import json
from collections.abc import Callable, Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console, Group
from rich.table import Column, Table
from rich.text import Text

from shardstep.cluster.api.results import Status

if TYPE_CHECKING:
    from shardstep.cluster.cli.bench import Figures
    from shardstep.cluster.plan import PoolPlan


def console() -> Console:
    """Names from a server or a model stay text: they are never read as markup."""
    plain = Console(markup=False, highlight=False, emoji=False)
    plain.width = plain.width if plain.is_terminal else 160
    return plain


def report(value: Any, show: Callable[[Any], Group], as_json: bool) -> None:
    """Print a command's result, as JSON or as `show` lays it out."""
    print(json.dumps(value, default=asdict), flush=True) if as_json else console().print(show(value))


def table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Table:
    columns = (Column(heading, justify="right") for heading in headings)
    made = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        made.add_row(*(Text(str(cell)) for cell in row))
    return made


def show_plan(plan: "PoolPlan") -> Group:
    def span(counts: tuple[int, int]) -> str:
        return "-".join(map(str, sorted(set(counts))))

    rows = (
        (
            rank.rank,
            span(rank.query_heads),
            span(rank.kv_heads),
            format_size(rank.weight_bytes),
            format_size(rank.cache_bytes),
            f"{plan.cache_tokens:,}",
        )
        for rank in plan.ranks
    )
    room = f"{format_size(plan.memory_bytes)} on {'each GPU' if plan.device == 'cuda' else 'one host'}"
    kinds = [plan.dtype, *([f"{plan.quantization} weights"] if plan.quantization else [])]
    kinds += [f"{plan.cache_dtype} cache"] if plan.cache_dtype != plan.dtype else []
    verdict = (
        f"The model fits. The longest request is {plan.longest_request:,} tokens, of a context of {plan.max_context:,}."
    )
    return Group(
        Text(f"{plan.model} in {', '.join(kinds)}, tp={len(plan.ranks)}, replicas={plan.replicas}, with {room}\n"),
        table(("rank", "query heads", "KV heads", "weights", "cache", "cache tokens"), rows),
        Text(f"\nA step takes up to {plan.max_batch_tokens:,} tokens.\n{plan.obstacle or verdict}"),
    )


def show_status(status: Status) -> Group:
    share = status.pages_in_use / max(status.pages_total, 1)
    facts = {
        "state": f"{status.state}, {'exact' if status.exact else 'not exact'}",
        "types": f"{status.quantization or 'unquantised'} weights, {status.cache_dtype} cache",
        **({"weights": f"version {status.weights_version:,}"} if status.weights_version else {}),
        **({"adapters": ", ".join(status.adapters)} if status.adapters else {}),
        "drafts": f"{status.drafter}: {status.accepted_tokens:,} of {status.drafted_tokens:,} tokens accepted",
        "queue": f"{status.running:,} running, {status.waiting:,} waiting",
        "cache": f"{status.pages_in_use:,} of {status.pages_total:,} pages in use ({share:.0%})",
        "so far": f"{status.preemptions:,} preemptions, {status.swaps:,} swaps, {status.restarts:,} restarts",
    }
    rows = (
        (
            each.replica,
            each.rank,
            each.node[:8],
            each.pid,
            each.device,
            each.kernels,
            format_size(each.weight_bytes),
            format_size(each.cache_bytes),
        )
        for each in status.workers
    )
    return Group(
        Text("".join(f"{name:8}{text}\n" for name, text in facts.items())),
        table(("replica", "rank", "node", "pid", "device", "kernels", "weights", "cache"), rows),
    )


def show_bench(runs: "list[Figures]") -> Group:
    def milliseconds(times: dict[str, float | None]) -> str:
        return " / ".join("-" if value is None else f"{value * 1000:,.0f}" for value in times.values())

    rows = (
        (
            "at once" if run.rate is None else f"{run.rate:.3g}",
            f"{run.requests_per_second:,.2f}",
            f"{run.tokens_per_second:,.0f}",
            run.refused,
            *map(milliseconds, (run.first_token, run.between_tokens, run.latency)),
        )
        for run in runs
    )
    headings = ("rate", "requests/s", "tokens/s", "refused", "first token", "between tokens", "latency")
    served = sorted((run for run in runs if run.completed), key=lambda run: run.tokens_per_second)
    return Group(table(headings, rows), Text("\nTimes are p50 / p90 / p99, in ms.\n"), _draw_latency(served))


def _draw_latency(runs: "list[Figures]") -> Text:
    if not runs:
        return Text()
    from plotext import figure, terminal

    terminal.limit(False, False)
    figure.clear()
    figure.plot_size(min(console().width, 90), 20)
    for name, marker in (("p99", "x"), ("p50", "o")):
        points = [run.tokens_per_second for run in runs], [run.latency[name] for run in runs]
        figure.draw(figure.signal(*points, marker=marker).lines().label(name))
    figure.label("output tokens a second", "x")
    figure.label("latency in seconds", "y")
    return Text(figure.build().string(colorless=True), no_wrap=True)


def format_size(num_bytes: int) -> str:
    power = min(max((num_bytes.bit_length() - 1) // 10, 1), 3)
    return f"{num_bytes / 1024**power:,.1f} {'KMG'[power - 1]}iB"
