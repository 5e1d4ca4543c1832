# SD 1.5, all weights and the text encoder, with prior preservation: the paper's method.
# Add your own: --data.instance_data photos/dog --data.instance_prompt "a photo of sks dog" --data.class_prompt "a photo of a dog"
# Faces take about 1,200 steps. If the subject's settings show up in every image, take fewer.
output_dir: runs/sd15-full
model:
  base: stable-diffusion-v1-5/stable-diffusion-v1-5
  train_text_encoder: true
  learning_rate: 2.0e-6
  gradient_checkpointing: auto
  weights_dtype: auto
data:
  num_class_images: 200
  resolution: 512
  global_batch_size: 1
checkpoint_every: null
checkpoint_every_minutes: 15
trainer:
  max_steps: 800
