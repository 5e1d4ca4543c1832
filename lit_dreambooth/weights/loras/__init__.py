"""LoRA files, ours and other programs'."""
