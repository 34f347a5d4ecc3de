"""The process of one rank. Nothing here knows about Ray.

A `Rank` (rank.py) has a `Shard` (shard.py), which holds the weights and the cache, and a `Session` (session.py), which
joins a group of ranks and runs the step loop (loop.py). The driver talks only to rank 0, in the messages of wire.py.
"""
