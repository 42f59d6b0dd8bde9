"""Matrix multiplication and convolution with prepacked operands."""
