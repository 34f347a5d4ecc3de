"""What infra/gpu-check concludes from its runs: whether Shardstep works, and whether it meets the targets."""

from collections.abc import Iterator
from typing import Any

Run = dict[str, Any]
"""The figures of one `engine`, `model`, `tp` and `exact`."""

_SHARE_OF_LIMIT, _H200_THROUGHPUT, _OVER_PEER = 0.85, 12_000, {"vllm": 1.0, "transformers": 1.5}
_OVER_BF16 = {"fp8": 1.6, "int4": 2.3}


def list_faults(report: dict[str, Any]) -> Iterator[str]:
    """A peer that fails is no fault of Shardstep's, and neither is a missed target."""
    yield from (f"The test {name} failed." for name in report.get("tests", {}).get("failed", ()))
    for name, model in report["models"].items():
        if "error" in model:
            yield f"The model {name} could not be prepared: {model['error']}"
        own = [run for run in report["runs"] if (run["engine"], run["model"]) == ("shardstep", name)]
        yield from (f"{name_run(run)}: {run['error']}" for run in own if "error" in run)
        if len({run["bits"] for run in own if run["exact"] and "bits" in run}) > 1:
            yield f"The exact results of {name} depend on tp."


def compare_with_targets(report: dict[str, Any]) -> Iterator[dict[str, Any]]:
    runs = [run for run in report["runs"] if "throughput" in run and "error" not in run]
    for own in (run for run in runs if run["engine"] == "shardstep" and not run["exact"]):
        found = []
        if (own["model"], own["tp"]) == ("bf16", 1):
            found.append(("share_of_decode_limit", own["share_of_decode_limit"], _SHARE_OF_LIMIT))
            found += [("throughput", own["throughput"], _H200_THROUGHPUT)] * ("H200" in report["device"])
        for peer in runs:
            if own["model"] in _OVER_BF16 and own["tp"] == 1 and name_run(peer) == "shardstep, bf16, tp=1":
                ratio = own["decode_rate"] / peer["decode_rate"]
                found.append(("decode_rate_over_bf16", ratio, _OVER_BF16[own["model"]]))
            if peer["engine"] in _OVER_PEER and (peer["model"], peer["tp"]) == (own["model"], own["tp"]):
                for figure in sorted({"decode_rate", "throughput"} & peer.keys()):
                    ratio = own[figure] / peer[figure]
                    found.append((f"{figure}_over_{peer['engine']}", ratio, _OVER_PEER[peer["engine"]]))
        for name, value, target in found:
            where = {"model": own["model"], "tp": own["tp"]}
            yield where | {"figure": name, "found": round(value, 3), "target": target, "is_met": value >= target}


def name_run(run: Run) -> str:
    return f"{run['engine']}, {run['model']}, tp={run['tp']}{', exact' * run['exact']}"


def summarise(report: dict[str, Any]) -> Iterator[str]:
    yield f"{'':<58}{'one request':>12}{'of limit':>10}{'batch':>10}  kill"
    for run in report["runs"]:
        figures = (("decode_rate", ",.0f", 12), ("share_of_decode_limit", ".0%", 10), ("throughput", ",.0f", 10))
        cells = "".join((format(run[name], spec) if name in run else "").rjust(width) for name, spec, width in figures)
        outcome = "FAILED" if "error" in run else "survived" if "seconds_with_a_kill" in run else ""
        yield f"{name_run(run):<58}{cells}  {outcome}".rstrip()
    for tp, name in sorted({(run["tp"], run["collectives"]) for run in report["runs"] if run.get("splits_rows")}):
        yield f"At tp={tp} the all-reduces go over {name}."
    for each in report["targets"]:
        verdict = "Met" if each["is_met"] else "Missed"
        yield "{}: {model}, tp={tp}: {figure} is {found:g}, and the target is {target:g}.".format(verdict, **each)
    yield from (f"Not run: {reason}" for reason in report["not_run"])
    yield from report["faults"]
    yield "Everything that ran works." if report["works"] else "Shardstep does not work on this machine."
