# SD 1.5, a LoRA on the UNet and the text encoder.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
# --data.class_prompt "a photo of a dog" keeps other dogs as they were.
# A face can take twice the steps.
output_dir: runs/sd15-lora
model:
  base: stable-diffusion-v1-5/stable-diffusion-v1-5
  train_text_encoder: true
  lora_rank: 16
  learning_rate: 1.0e-4
  lr_schedule: cosine
  warmup_steps: 50
  min_snr_gamma: 5
  gradient_checkpointing: auto
  offload_blocks: auto
  quantize: auto
data:
  resolution: 512
  global_batch_size: 2
  num_class_images: 100
samples:
  grids: 6
checkpoint_every: null
checkpoint_every_minutes: 5
trainer:
  max_steps: 400
