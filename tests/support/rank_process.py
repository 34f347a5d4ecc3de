"""One rank as a plain process, with a clock and free memory of its own. It talks in pickles on its standard streams."""

import pickle
import sys
import time

from shardstep.worker import rank as rank_module


def tell(value):
    pickle.dump(value, sys.stdout.buffer)
    sys.stdout.flush()


def main():
    config, seat, free_bytes = pickle.load(sys.stdin.buffer)
    rank_module.free_memory = lambda: free_bytes
    monotonic, wall = time.monotonic, time.time
    time.monotonic, time.time = lambda: monotonic() * (1 + seat.rank), lambda: wall() + 1e6 * seat.rank
    rank = rank_module.Rank(config, seat)
    tell(rank.open() if seat.rank == 0 else None)
    tell(rank.load(pickle.load(sys.stdin.buffer)))
    plans, execute = [], rank.runner.execute

    def recording(plan):
        plans.append([segment[:4] for segment in plan.segments])
        return execute(plan)

    rank.runner.execute = recording
    tell((rank.run(), plans, [name for name in ("transformers", "ray") if name in sys.modules]))


if __name__ == "__main__":
    main()
