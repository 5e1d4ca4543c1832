# SD 3.5 Medium, a LoRA. The model is gated: accept its terms, and set HF_TOKEN.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
output_dir: runs/sd3-lora
model:
  base: stabilityai/stable-diffusion-3.5-medium
  lora_rank: 16
  learning_rate: 2.0e-4
  warmup_steps: 50
  gradient_checkpointing: auto
  offload_blocks: auto
  quantize: auto
data:
  resolution: 1024
  global_batch_size: 2
  num_class_images: 100
samples:
  grids: 6
checkpoint_every: null
checkpoint_every_minutes: 5
trainer:
  max_steps: 1000
