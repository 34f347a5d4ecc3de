"""Carrying out one plan of the scheduler on the device."""
