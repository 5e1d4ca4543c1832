# ZeRO 1 with the optimizer in the host's memory.
# Stack it on a recipe: --config sd15-full --config deepspeed-1-offload
trainer:
  strategy: deepspeed_stage_1_offload
  devices: auto
