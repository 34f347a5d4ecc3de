"""The kernels in plain torch: the oracle for the other backends, and the fallback where there is no compiler.

torch picks its order of summation by shape, so results here may change in their last bits with the batch.
"""
