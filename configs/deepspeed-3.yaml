# ZeRO 3: the optimizer, the gradients and the weights are split over the GPUs.
# Stack it on a recipe: --config sd15-full --config deepspeed-3
trainer:
  strategy: deepspeed_stage_3
  devices: auto
