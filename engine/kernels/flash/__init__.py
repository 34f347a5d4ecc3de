"""Attention by flash-attn, among the Triton kernels. Written against the source of flash-attn 2.8.3.post2."""
