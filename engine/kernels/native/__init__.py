"""The CPU kernels: C++ with a plain C interface, built on first use for the CPU at hand."""
