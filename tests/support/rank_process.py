"""One rank as a plain process, with a clock and free memory of its own. It talks in pickles on its standard streams."""

import os
import pickle
import sys
import time

from shardstep.worker import session, shard
from shardstep.worker.rendezvous import Listeners


def tell(answers, value):
    pickle.dump(value, answers)
    answers.flush()


def main():
    config, placement, free_bytes = pickle.load(sys.stdin.buffer)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # NCCL prints.
    if free_bytes:
        session.free_bytes = shard.free_bytes = lambda _: free_bytes
    monotonic, wall = time.monotonic, time.time
    time.monotonic, time.time = lambda: monotonic() * (1 + placement.rank), lambda: wall() + 1e6 * placement.rank
    listeners = Listeners(placement.host) if placement.rank == 0 else None
    tell(answers, listeners and listeners.rendezvous)
    rendezvous = pickle.load(sys.stdin.buffer)
    rank = session.Session(shard.Shard(config, placement), rendezvous, listeners)
    tell(answers, rank.warm_up(rank.shape))
    plans, launch = [], rank.runner.launch

    def recording(plan):
        plans.append([segment[:4] for segment in plan.segments])
        return launch(plan)

    rank.runner.launch = recording
    tell(answers, (rank.run(), plans, [name for name in ("transformers", "ray") if name in sys.modules]))


if __name__ == "__main__":
    main()
