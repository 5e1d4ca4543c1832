# DDP that times the link, and sends less where it is slow. The result then depends on the number of GPUs.
# Stack it on a recipe: --config sd15-full --config ddp-slow-link
trainer:
  strategy: ddp
  devices: auto
sync: auto
