"""Tiny checkpoints with an MTP layer, which transformers does not write."""

import torch
from safetensors.torch import load_file, save_file

from support import models
from support.models import FAMILIES


def add_mtp_layer(folder, family):
    """Stores the last layer of a longer model as the MTP layer. Returns that model, and the other new tensors."""
    model_type, sizes = FAMILIES[family]
    kinds = {"layer_types": [*sizes["layer_types"], "full_attention"]} if "layer_types" in sizes else {}
    models.save(models.make_model(model_type, **sizes), folder)
    models.save(longer := models.make_model(model_type, **sizes | kinds, num_hidden_layers=4), folder / "longer")
    layer = {
        name: each for name, each in load_file(folder / "longer/model.safetensors").items() if ".layers.3." in name
    }
    generator, offset = torch.Generator().manual_seed(1), 0 if kinds else 1
    own = [offset + 0.3 * torch.randn(60, generator=generator) for _ in range(3)]
    own.append(0.15 * torch.randn(60, 120, generator=generator))
    names = [f"model.layers.3.{name}" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
    if kinds:
        names = [f"mtp.{name}" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]
        layer = {name.replace("model.layers.3.", "mtp.layers.0."): each for name, each in layer.items()}
    layer |= {f"{name}.weight": each for name, each in zip(names, own, strict=True)}
    save_file(load_file(folder / "model.safetensors") | layer, folder / "model.safetensors")
    longer.set_experts_implementation("eager")
    return longer, [*(weight + 1 - offset for weight in own[:3]), own[3]]
