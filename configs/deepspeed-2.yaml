# ZeRO 2: the optimizer and the gradients are split over the GPUs.
# Stack it on a recipe: --config sd15-full --config deepspeed-2
trainer:
  strategy: deepspeed_stage_2
  devices: auto
