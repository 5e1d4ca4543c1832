"""Small encoders with random weights, for tests that are not about the scores' meaning."""

import torch
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

import random_models

DINO, SIGLIP = "facebook/dinov2-small", "google/siglip-base-patch16-224"
REAL = {"validation.image_encoder": DINO, "validation.text_image_encoder": SIGLIP, "validation.diversity_encoder": DINO}


def write_clip(folder):
    torch.manual_seed(0)
    words = random_models.tokenizer()
    vision = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    text = random_models.text_config(words, 16, 1, 2).to_dict()
    config = CLIPConfig(text_config=text, vision_config={**vision, "num_hidden_layers": 1}, projection_dim=16)
    for part in (CLIPModel(config), words, CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)):
        part.save_pretrained(folder)
    return {key: str(folder) for key in REAL}
