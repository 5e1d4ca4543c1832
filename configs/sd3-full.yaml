# SD 3.5 Medium, all weights, on a 40 GB card or with --config fsdp. The model is gated: accept its terms, and set HF_TOKEN.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog" --data.class_prompt "a photo of a dog"
output_dir: runs/sd3-full
model:
  base: stabilityai/stable-diffusion-3.5-medium
  learning_rate: 1.0e-5
  warmup_steps: 50
  gradient_checkpointing: auto
  weights_dtype: auto
data:
  num_class_images: 200
  resolution: 1024
  global_batch_size: 2
checkpoint_every: null
checkpoint_every_minutes: 30
trainer:
  max_steps: 1000
