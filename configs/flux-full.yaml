# FLUX.1 [dev], all weights, sharded over eight 80 GB cards. The model is gated: accept its terms, and set HF_TOKEN.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
output_dir: runs/flux-full
model:
  base: black-forest-labs/FLUX.1-dev
  learning_rate: 1.0e-5
  warmup_steps: 50
  gradient_checkpointing: auto
data:
  resolution: 1024
  global_batch_size: 8
checkpoint_every: null
checkpoint_every_minutes: 60 # Each is 143 GB.
trainer:
  strategy: fsdp
  devices: 8
  max_steps: 750
