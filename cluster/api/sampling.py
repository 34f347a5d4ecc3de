"""`Sampling` is part of the API, but is declared in engine/core/sampling.py, where the ranks can import it too."""

from shardstep.engine.core.sampling import Sampling as Sampling
