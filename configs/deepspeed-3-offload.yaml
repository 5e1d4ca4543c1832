# ZeRO 3 with the optimizer and the weights in the host's memory.
# Stack it on a recipe: --config sd15-full --config deepspeed-3-offload
trainer:
  strategy: deepspeed_stage_3_offload
  devices: auto
