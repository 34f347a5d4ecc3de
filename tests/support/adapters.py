"""Random LoRA adapters, saved by PEFT itself."""

import copy

import peft
import torch

from support.models import reference


def save_adapter(model_folder, folder, seed=0, **settings):
    """Returns the folder, and PEFT's model as the reference."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(copy.deepcopy(reference(model_folder)), config).requires_grad_(False).eval()
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if ".lora_" in name:
            parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    model.save_pretrained(folder)
    return str(folder), model
