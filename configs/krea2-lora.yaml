# Krea 2, a LoRA that trains on Raw in 8 bits and is sampled on Turbo. It fits a 24 GB card.
# Licence: the Krea 2 Community License, which limits commercial use by larger companies.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
output_dir: runs/krea2-lora
model:
  base: krea/Krea-2-Raw
  quantize: int8
  lora_rank: 16
  learning_rate: 1.0e-4
  warmup_steps: 50
  gradient_checkpointing: true
data:
  resolution: 1024
  global_batch_size: 1
samples:
  base: krea/Krea-2-Turbo
  images_per_prompt: 2
checkpoint_every: null
checkpoint_every_minutes: 5
trainer:
  max_steps: 1500
