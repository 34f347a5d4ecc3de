"""The driver: the pool, its placement on Ray, and the ways in."""
