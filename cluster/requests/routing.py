"""Which replica a request goes to, and when it moves to another."""

from collections.abc import Callable, Sequence
from itertools import islice

from shardstep.cluster.requests.open_request import Key, OpenRequest
from shardstep.cluster.requests.replica_queue import BLOCK_TOKENS, ReplicaQueue
from shardstep.engine.core.messages import Command

# A wholly cached prompt outweighs this many sequences, plus this share of the lightest replica's.
_CACHED_SEQUENCES, _CACHED_SHARE = 4, 0.25


class Router:
    """Each open request is in one lane. It waits in a lane that is not open only while it has nowhere else to go."""

    def __init__(self, sends: Sequence[Callable[[Command], object]]) -> None:
        self.lanes = [ReplicaQueue(send, self._take_ids) for send in sends]
        self.of_sequence: dict[int, OpenRequest] = {}
        """The choices that have not ended."""
        self._lane_of: dict[Key, ReplicaQueue] = {}
        self._next_id = 0

    def place(self, entry: OpenRequest, lane: ReplicaQueue | None = None) -> None:
        """Under new sequence ids, so that whatever another replica still says of it is dropped."""
        blocks = _hash_blocks(entry.command.token_ids, entry.command.owner) if len(self.lanes) > 1 else []
        lane = self._lane_of[entry.key] = lane or self._choose(blocks)
        entry.renumber(self._take_ids(entry.command.num_choices))
        self.of_sequence.update(dict.fromkeys(entry.open_ids, entry))
        lane.add(entry, blocks)

    def remove(self, entry: OpenRequest) -> ReplicaQueue:
        lane = self._lane_of.pop(entry.key)
        lane.remove(entry)
        for sequence_id in entry.sequence_ids:
            self.of_sequence.pop(sequence_id, None)
        return lane

    def evacuate(self) -> None:
        """Empty the lanes that are not open. A suspect stays for its trial, lest it bring down every group."""
        if any(lane.dispatch.is_open for lane in self.lanes):
            for lane in self.lanes:
                for entry in [] if lane.dispatch.is_open else list(lane.entries.values()):
                    if lane.is_stranded or not (entry.is_suspect or lane.dispatch.is_trying(entry)):
                        self.remove(entry)
                        self.place(entry)

    def level(self, busy: ReplicaQueue) -> None:
        """A replica that has begun all it has takes over some of what waits on a busier one."""
        for lane in self.lanes:
            if lane.dispatch.is_open and not lane.has_waiting and busy.dispatch.is_open and busy.has_backlog:
                spare = (busy.num_sequences - lane.num_sequences) // 2
                for entry in reversed(list(islice(busy.newest_waiting(), max(spare, 0)))):
                    if (spare := spare - len(entry.sequence_ids)) >= 0:
                        self.remove(entry).cancel(entry.sequence_ids)
                        self.place(entry, lane)

    def _choose(self, blocks: Sequence[int]) -> ReplicaQueue:
        lanes = [lane for lane in self.lanes if lane.dispatch.is_open]
        if not lanes:
            return min(self.lanes, key=lambda lane: lane.is_stranded)
        worth = (_CACHED_SEQUENCES + _CACHED_SHARE * min(lane.num_sequences for lane in lanes)) / max(len(blocks), 1)
        return min(lanes, key=lambda lane: lane.num_sequences - worth * lane.count_cached(blocks))

    def _take_ids(self, count: int) -> int:
        self._next_id += count
        return self._next_id - count


def _hash_blocks(token_ids: Sequence[int], owner: str) -> list[int]:
    """Each block's hash covers all before it. A collision costs only a worse choice."""
    chain = hash(owner)
    starts = range(0, len(token_ids) - BLOCK_TOKENS + 1, BLOCK_TOKENS)
    return [chain := hash((chain, *token_ids[start : start + BLOCK_TOKENS])) for start in starts]
