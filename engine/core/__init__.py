"""Scheduling as a state machine without I/O: plain data in, plain data out."""
