"""How many tokens a second one driver can carry, in Python and over gRPC.

Its rank runs no model and no scheduler. It reports random tokens for every open request, as fast as the driver takes
them. Over gRPC, the client shares the cores with the server.
"""

import argparse
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from engines import serving
from growth import save_model
from shardstep import Client, Pool, Sampling
from shardstep.cluster.cli.main import main as run_command
from shardstep.cluster.launch.ray import group
from shardstep.cluster.launch.ray.actor import RankActor
from shardstep.engine.core.messages import Admit, Load, Output, Report, Sample, Started

_VOCABULARY = 49152


def report_random_tokens(loop) -> int:
    """Stands in for the step loop."""
    samples, num_left = [Sample(token_id, None, []) for token_id in range(_VOCABULARY)], {}
    while True:
        commands = loop._link.receive(0 if num_left else 0.1)
        if not all(isinstance(command, Admit) for command in commands):
            return 0
        num_left |= {each.sequence_id: each.max_length - each.num_prompt_tokens for each in commands}
        pairs = zip(num_left.items(), random.choices(samples, k=len(num_left)), strict=True)
        if outputs := [Output(number, sample, None if left > 1 else "length") for (number, left), sample in pairs]:
            loop._link.send(Report([Started(each.sequence_id, 0) for each in commands], [], outputs, Load()))
            time.sleep(0.001)
        num_left = {number: left - 1 for number, left in num_left.items() if left > 1}


class ScriptedActor(RankActor):
    def run(self) -> int:
        from shardstep.worker.loop import StepLoop

        StepLoop.run = report_random_tokens
        return super().run()


def measure_rate(pool: Pool | Client, streams: bool, num_requests: int, num_tokens: int) -> float:
    prompts, sampling = [list(range(400, 432))] * num_requests, Sampling(max_tokens=num_tokens, ignore_eos=True)
    began = time.perf_counter()
    if streams:
        with ThreadPoolExecutor(num_requests) as callers:
            results = list(callers.map(lambda prompt: pool.submit(prompt, sampling).result(), prompts))
    else:
        results = pool.generate(prompts, sampling)
    return sum(result.usage.completion_tokens for result in results) / (time.perf_counter() - began)


def main() -> None:
    group.RankActor = ScriptedActor
    if sys.argv[1:2] == ["serve"]:
        sys.exit(run_command())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=500)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        save_model(folder, _VOCABULARY)
        _, address = stack.enter_context(serving([sys.executable, __file__], model=folder))
        pool, client = stack.enter_context(Pool(folder)), stack.enter_context(Client(address))
        ways = {"Pool.generate": (pool, False), "Client.generate": (client, False), "gRPC streams": (client, True)}
        turns = [[measure_rate(*way, args.requests, args.tokens) for way in ways.values()] for _ in range(args.repeats)]
    for name, rates in zip(ways, zip(*turns, strict=True), strict=True):
        print(f"{name}: {statistics.median(rates):,.0f} tokens a second ({min(rates):,.0f} to {max(rates):,.0f})")


if __name__ == "__main__":
    main()
