"""The kernels that numba compiles for prediction, and the SIMD type and JIT decorators they use.

Imports in these modules are eager, because numba reads a kernel's globals without resolving lazy
imports. Compiled functions take their flags positionally, because numba has no keyword-only
parameters.
"""
