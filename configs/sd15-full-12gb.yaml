# SD 1.5, all of the UNet, on a 12 GB card. It needs the 8bit extra.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog" --data.class_prompt "a photo of a dog"
output_dir: runs/sd15-full
model:
  base: stable-diffusion-v1-5/stable-diffusion-v1-5
  optimizer: adamw8bit
  learning_rate: 2.0e-6
  gradient_checkpointing: auto
data:
  num_class_images: 200
  resolution: 512
  global_batch_size: 1
checkpoint_every: null
checkpoint_every_minutes: 15
trainer:
  max_steps: 1200
