# SDXL, a LoRA on the UNet.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
# --data.class_prompt "a photo of a dog" keeps other dogs as they were.
output_dir: runs/sdxl-lora
model:
  base: stabilityai/stable-diffusion-xl-base-1.0
  lora_rank: 16
  learning_rate: 1.0e-4
  warmup_steps: 50
  min_snr_gamma: 5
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
  max_steps: 1000
