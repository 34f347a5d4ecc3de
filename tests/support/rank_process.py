"""One rank as a plain process, with a clock and free memory of its own. It talks in pickles on its standard streams."""

import os
import pickle
import sys
import time

from shardstep.worker import rank as rank_module


def tell(answers, value):
    pickle.dump(value, answers)
    answers.flush()


def main():
    config, seat, free_bytes = pickle.load(sys.stdin.buffer)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # NCCL prints.
    if free_bytes:
        rank_module.free_bytes = lambda _: free_bytes
    monotonic, wall = time.monotonic, time.time
    time.monotonic, time.time = lambda: monotonic() * (1 + seat.rank), lambda: wall() + 1e6 * seat.rank
    rank = rank_module.Rank(config, seat)
    tell(answers, rank.open() if seat.rank == 0 else None)
    tell(answers, rank.load(pickle.load(sys.stdin.buffer)))
    plans, launch = [], rank.runner.launch

    def recording(plan):
        plans.append([segment[:4] for segment in plan.segments])
        return launch(plan)

    rank.runner.launch = recording
    tell(answers, (rank.run(), plans, [name for name in ("transformers", "ray") if name in sys.modules]))


if __name__ == "__main__":
    main()
