"""Checking a request against the model, and turning it into a command for the ranks."""
