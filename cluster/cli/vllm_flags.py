"""What to say to a flag of vLLM's. The nearest spelling would mislead, as --page-size for --tensor-parallel-size."""

_OUR_NAMES = {
    "--tensor-parallel-size": "--tp",
    "--data-parallel-size": "--replicas",
    "--max-model-len": "--max-context",
    "--max-num-seqs": "--max-batch-requests",
    "--max-num-batched-tokens": "--max-batch-tokens",
    "--gpu-memory-utilization": "--memory-fraction",
    "--block-size": "--page-size",
    "--enforce-eager": "--no-cuda-graphs",
    "--lora-modules": "--adapter NAME=PATH",
    "--max-loras": "--max-adapters",
    "--speculative-config": "--speculate or --draft-model",
    "--allowed-origins": "--cors-origin",
}
_PARSER_FLAGS = ("--enable-auto-tool-choice", "--tool-call-parser", "--reasoning-parser")


def advice_for(flag: str) -> str | None:
    if flag in _PARSER_FLAGS:
        return f"Leave {flag} out: the format of tool calls and reasoning follows from the model's files."
    return f"In place of vLLM's {flag}, use {_OUR_NAMES[flag]}." if flag in _OUR_NAMES else None
