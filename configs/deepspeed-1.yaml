# ZeRO 1: the optimizer is split over the GPUs.
# Stack it on a recipe: --config sd15-full --config deepspeed-1
trainer:
  strategy: deepspeed_stage_1
  devices: auto
