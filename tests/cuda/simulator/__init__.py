"""A PTX simulator in NumPy, which runs the shipped kernels behind the driver's and torch's interfaces.

It shares no code with the kernels: each instruction is implemented from the PTX manual.
"""
