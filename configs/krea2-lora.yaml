# Krea 2, a LoRA that trains on Raw and is sampled on Turbo.
# Licence: the Krea 2 Community License, which limits commercial use by larger companies.
# Both models are gated: accept the terms of each, and set HF_TOKEN.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
output_dir: runs/krea2-lora
model:
  base: krea/Krea-2-Raw
  lora_rank: 16
  learning_rate: 1.0e-4
  warmup_steps: 50
  gradient_checkpointing: auto
  offload_blocks: auto
  quantize: auto
data:
  resolution: 1024
  global_batch_size: 1
  num_class_images: 100
samples:
  base: krea/Krea-2-Turbo
  grids: 6
checkpoint_every: null
checkpoint_every_minutes: 5
trainer:
  max_steps: 1500
