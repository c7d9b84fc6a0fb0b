"""Triton kernels and cuBLAS products, for NVIDIA GPUs.

Every launch here can be captured in a CUDA graph: its shape depends on the bucket alone, and what
changes from step to step is read from device memory. `rows.py` and `seats.py` define that memory.
"""
