"""The memory of the paged KV cache, and the swap space beside it."""
