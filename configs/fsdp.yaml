# FSDP2: each GPU holds its share of the weights, gradients and optimizer.
# Stack it on a recipe: --config sd15-full --config fsdp
trainer:
  strategy: fsdp
  devices: auto
