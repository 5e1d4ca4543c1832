"""A `--network_module` for kohya: its own LoRA, on the attention projections alone, as the other contestants have."""

from networks.lora import LoRANetwork, create_network

__all__ = ["create_network"]

LoRANetwork.UNET_TARGET_REPLACE_MODULE = ["CrossAttention"]
