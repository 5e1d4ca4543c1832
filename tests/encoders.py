"""Encoders for tests: real ones, one with random weights, and one that knows the drawn world."""

import numpy as np
import torch
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel

import drawn_world as world
import random_models

DINO, SIGLIP = "facebook/dinov2-small", "google/siglip-base-patch16-224"
REAL = {"validation.image_encoder": DINO, "validation.text_image_encoder": SIGLIP, "validation.diversity_encoder": DINO}


def _clip(words, width, layers):
    torch.manual_seed(0)
    vision = {"image_size": 32, "patch_size": 8, "hidden_size": width, "intermediate_size": width}
    vision |= {"num_attention_heads": 2, "num_hidden_layers": layers}
    text = random_models.text_config(words, width, 1, 2).to_dict()
    config = CLIPConfig(text_config=text, vision_config=vision, projection_dim=width)
    return CLIPModel(config), words, CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)


def _write(parts, folder):
    for part in parts:
        part.save_pretrained(folder)
    return {key: str(folder) for key in REAL}


def write_clip(folder):
    return _write(_clip(random_models.tokenizer(), 16, 1), folder)


def write_drawn_clip(folder):
    """A CLIP trained on the drawn world's captions. It never sees the subject."""
    model, words, processor = parts = _clip(random_models.tokenizer(world.WORDS, length=16), 64, 2)
    rng = np.random.default_rng(0)
    images, captions = zip(*(world.draw_scene(rng) for _ in range(2048)), strict=True)
    pixels = processor(list(images), return_tensors="pt").pixel_values
    ids = words(list(captions), padding="max_length", truncation=True, return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
    for rows in torch.randint(len(ids), (400, 48)):
        model(input_ids=ids[rows], pixel_values=pixels[rows], return_loss=True).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return _write(parts, folder)
