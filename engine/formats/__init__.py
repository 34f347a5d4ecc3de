"""Quantised checkpoints. Each format's file says what its config means, and how its tensors make a `Quantized`."""
