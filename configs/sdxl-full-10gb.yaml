# SDXL, all of the UNet, on a 10 GB card that has bf16. On a larger card it keeps fp32 weights if they fit.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog"
output_dir: runs/sdxl-full
model:
  base: stabilityai/stable-diffusion-xl-base-1.0
  optimizer: adafactor
  learning_rate: 5.0e-6
  warmup_steps: 100
  max_grad_norm: null # Adafactor clips each tensor's update itself.
  gradient_checkpointing: auto
  step_in_backward: auto
  weights_dtype: auto
data:
  resolution: 1024
  global_batch_size: 1
checkpoint_every: null
checkpoint_every_minutes: 30
trainer:
  max_steps: 2000
