"""The decoder, and what it takes to load one rank's share of it."""
