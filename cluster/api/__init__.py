"""The types that `Pool` and `Client` share. Nothing here imports torch or Ray."""
