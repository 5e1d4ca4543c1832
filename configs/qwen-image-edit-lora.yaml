# Qwen-Image-Edit 2511, a LoRA that learns an edit.
# Licence: Apache-2.0.
# Add your own:
#   --data.instance_data pairs/after --data.reference_data pairs/before --data.instance_prompt "make it snow"
output_dir: runs/qwen-image-edit-lora
model:
  base: Qwen/Qwen-Image-Edit-2511
  lora_rank: 16
  learning_rate: 1.0e-4
  warmup_steps: 50
  gradient_checkpointing: auto
  offload_blocks: auto
  quantize: auto
data:
  resolution: 1024
  global_batch_size: 1
samples:
  grids: 6
checkpoint_every: null
checkpoint_every_minutes: 5
trainer:
  max_steps: 2000
