# For SD 3 and FLUX.1: pairs of GPUs work on the same images, each on half of the heads, and FSDP2 shards over the pairs.
# Stack it on a recipe: --config flux-full --config tensor-parallel
trainer:
  strategy:
    class_path: lit_dreambooth.parallel.fsdp.FSDP
    init_args:
      tensor_parallel_size: 2
  devices: auto
