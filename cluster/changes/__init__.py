"""Changing a running pool: new weights, pauses and sleep."""
