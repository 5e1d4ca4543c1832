# SDXL, all of the UNet, on a 24 GB card, with fp32 weights. Those and their gradients fill the card, so a step is
# one pass of one image. For prior preservation or a larger batch, take sdxl-full with --config fsdp-offload.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
output_dir: runs/sdxl-full
model:
  base: stabilityai/stable-diffusion-xl-base-1.0
  optimizer: adafactor
  learning_rate: 5.0e-6
  warmup_steps: 100
  gradient_checkpointing: auto
data:
  resolution: 1024
  global_batch_size: 1
checkpoint_every: null
checkpoint_every_minutes: 30
trainer:
  max_steps: 2000
