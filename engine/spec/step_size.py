"""How many tokens a step takes when the user does not say."""

CPU_STEP_TOKENS = 512
MIN_GPU_STEP_TOKENS = 2048


def choose_gpu_step_tokens(spare_bytes: int) -> int:
    """`spare_bytes` is a GPU's whole memory less its weights, which does not change from one start to the next.

    Larger steps prefill faster, above all when the model is split, but their activations take memory from the cache.
    """
    return 8192 if spare_bytes >= 32 << 30 else 4096 if spare_bytes >= 16 << 30 else MIN_GPU_STEP_TOKENS
