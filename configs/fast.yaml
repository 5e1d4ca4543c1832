# Keeps a LoRA's frozen base in 8 bits, and multiplies in them. The model changes a little: see docs/speed.md.
# It needs an RTX 30 series, an A100 or a later GPU. Stack it on a recipe: --config flux-lora --config fast
model:
  quantize: int8
  quantized_matmul: true
