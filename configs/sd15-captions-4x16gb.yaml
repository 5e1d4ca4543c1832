# SD 1.5 on captioned images, all of the UNet with EMA, sharded over four 16 GB cards.
# Add your own: --data.instance_data captioned/
output_dir: runs/sd15-captions
model:
  base: stable-diffusion-v1-5/stable-diffusion-v1-5
  learning_rate: 1.0e-5
  ema_decay: 0.9999
  gradient_checkpointing: auto
data:
  resolution: 512
  random_flip: true
  global_batch_size: 16
  micro_batch_size: 4
checkpoint_every: null
checkpoint_every_minutes: 15
trainer:
  strategy: fsdp
  devices: 4
  max_steps: 5000
