# FLUX.2 [dev], a LoRA.
# Licence: the FLUX Non-Commercial License. The model is gated: accept its terms, and set HF_TOKEN.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
output_dir: runs/flux2-dev-lora
model:
  base: black-forest-labs/FLUX.2-dev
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
  grids: 6
checkpoint_every: null
checkpoint_every_minutes: 5
trainer:
  max_steps: 1500
