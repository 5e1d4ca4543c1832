# ZeRO 2 with the optimizer in the host's memory.
# Stack it on a recipe: --config sd15-full --config deepspeed-2-offload
trainer:
  strategy: deepspeed_stage_2_offload
  devices: auto
