"""One rank's share of a model. The folders are layers, and each imports only from those below it in this list.

step         Carries out one plan: stages the inputs, runs the model and samples.
sampling     Turns rows of logits into tokens.
model        The decoder, the loading of its weights, and the fallback to transformers' modules.
cache        The memory of the paged KV cache, and swap space.
collectives  Gathers and broadcasts between the ranks of a group.
kernels      The ops that a decoder is made of, with one folder for each backend.
system       The host and the device.
spec         A model and its sharding as plain data. It imports no torch.
core         The scheduler, a state machine without I/O. It imports no torch.
"""
