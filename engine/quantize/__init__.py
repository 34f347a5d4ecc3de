"""Quantising a 16- or 32-bit checkpoint as it loads, with no calibration data."""
