# Anima, a LoRA.
# Licence: the CircleStone Labs Non-Commercial License.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
output_dir: runs/anima-lora
model:
  base: circlestone-labs/Anima-Base-v1.0-Diffusers
  lora_rank: 16
  learning_rate: 5.0e-5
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
