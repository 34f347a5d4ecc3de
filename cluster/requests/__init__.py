"""The driver's bookkeeping: from a request to a command, and from reports to results. No I/O and no clock."""
