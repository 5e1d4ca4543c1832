"""LoRA, DoRA and LoKr: what trains where the base is frozen."""
