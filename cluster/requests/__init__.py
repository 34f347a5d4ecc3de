"""The driver's bookkeeping, as a state machine with no I/O, clock or lock. Start with ledger.py."""
