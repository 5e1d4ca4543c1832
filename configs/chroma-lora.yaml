# Chroma1-HD, a LoRA.
# Licence: Apache-2.0.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
output_dir: runs/chroma-lora
model:
  base: lodestones/Chroma1-HD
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
