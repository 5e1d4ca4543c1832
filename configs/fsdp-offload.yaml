# FSDP2 with the shards and the optimizer in the host's memory. It works on one GPU too.
# Stack it on a recipe: --config sd15-full --config fsdp-offload
trainer:
  strategy: fsdp_offload
  devices: auto
