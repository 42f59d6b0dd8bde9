"""Tensor operations. They validate arguments, allocate results and call the backend of the device."""
