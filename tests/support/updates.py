import torch


def nudge(model, seed, part=""):
    """Changes, in place, each parameter whose name has that part. Returns the model."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if part in name:
            parameter.add_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model
