"""Small random adapters that PEFT writes."""

import copy
import json

import peft
import safetensors.torch
import torch


def save_adapter(folder, base, seed=0, **options):
    """Writes an adapter for the transformers model `base`, and returns the two as PEFT loads them."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(0.06 * torch.randn(parameter.shape, generator=generator))
    model.save_pretrained(folder)
    return peft.PeftModel.from_pretrained(copy.deepcopy(base), folder).eval()


def edit_config(folder, **options):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | options))


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    safetensors.torch.save_file(change(tensors), path)
