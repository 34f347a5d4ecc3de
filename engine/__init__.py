"""One rank's share of a model: its scheduler, weights, cache, kernels and collectives."""
