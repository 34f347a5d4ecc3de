"""Keeping each replica serving: starting its group of ranks, watching it, and replacing it when it fails."""
