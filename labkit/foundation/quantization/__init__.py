"""Quantized weights: how they lie in memory, the layers that hold them, and `labkit.quantize`."""
