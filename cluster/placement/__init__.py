"""Putting a group of ranks on Ray, and talking to it."""
