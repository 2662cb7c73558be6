"""Random LoRA adapters, made and saved by PEFT."""

import torch

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(model, folder, seed=0, **settings):
    """Returns the adapted model. No B is zero, as it would be before training."""
    import peft

    torch.manual_seed(seed)
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": SEVEN, "init_lora_weights": False}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings)).eval()
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted
