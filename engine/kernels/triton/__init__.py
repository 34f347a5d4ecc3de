"""The kernels in Triton, for NVIDIA and AMD GPUs. With TRITON_INTERPRET=1 they run on a CPU, slowly.

Upper-case parameters are fixed when a kernel is compiled. No kernel is specialised on the number of rows.
"""
