"""Triton kernels. Each has a plain PyTorch twin one folder up, and is imported only once its gate opens."""
