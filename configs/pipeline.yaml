# For the transformers: each GPU holds a run of the blocks, and only activations cross between them.
# Stack it on a recipe: --config flux-full --config pipeline
trainer:
  strategy: pipeline
  devices: auto
