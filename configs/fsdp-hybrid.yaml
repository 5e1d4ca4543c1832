# FSDP2 inside each node, with a copy on every node: only gradients cross between nodes.
# Stack it on a recipe: --config sd15-full --config fsdp-hybrid
trainer:
  strategy: fsdp_hybrid
  devices: auto
