# SDXL, all of the UNet. It takes one 48 GB card, or several smaller ones with --config fsdp.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog" --data.class_prompt "a photo of a dog"
output_dir: runs/sdxl-full
model:
  base: stabilityai/stable-diffusion-xl-base-1.0
  learning_rate: 5.0e-6
  warmup_steps: 50
  gradient_checkpointing: auto
  weights_dtype: auto
data:
  num_class_images: 200
  resolution: 1024
  global_batch_size: 2
checkpoint_every: null
checkpoint_every_minutes: 30 # Each is 31 GB.
trainer:
  max_steps: 1000
