# Teaches a small drawn-world model a new ball, on the CPU, with nothing to download.
# The six photos show it only on grass and on sand. Afterwards, open runs/demo/samples/before-after.png.
output_dir: runs/demo
model:
  base: demo:base
  train_text_encoder: true
  learning_rate: 2.0e-4
  lr_schedule: cosine
  class_image_steps: 10
  class_image_guidance_scale: 2
data:
  instance_data: demo:photos
  class_prompt: a ball
  num_class_images: 96
  global_batch_size: 4
samples:
  prompts: [a sks ball on grass, a sks ball in snow, a sks ball at night, a sks ball at sunset, a ball]
  images_per_prompt: 5
  guidance_scale: 2
trainer:
  accelerator: cpu
  max_steps: 300
