"""A tracing DSL for explicit SIMD.

Kernel code runs once, while numba compiles it, and each operator applied to a `Value` emits one LLVM
instruction. A Python `if` or `for` is therefore evaluated at compile time, and `if_then`, `if_else` and
`loop` at run time.
"""
