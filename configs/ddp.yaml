# Every GPU holds the whole model. The fastest, where the model fits.
# Stack it on a recipe: --config sd15-full --config ddp
trainer:
  strategy: ddp
  devices: auto
timeout: 1800
