"""The keys of Lightning's that most runs need, with their defaults and their meaning here."""

SEED = ("0", "The plan, the noise and a LoRA's first weights follow from this seed.")
COMMON_KEYS = {
    "accelerator": ("auto", "This is `auto` or `cuda` for GPUs, `tpu`, or `cpu`, which must be asked for."),
    "devices": ("1", "Each node trains on these devices: a number, a list of GPUs, or `auto` for all."),
    "num_nodes": ("1", "The run trains on this many machines."),
    "strategy": (
        "auto",
        "This spreads the work, as `ddp`, `fsdp` and `pipeline` do. `auto` is DDP on several devices.",
    ),
    "precision": ("null", "This is `32-true`, `bf16-mixed` or `16-mixed`. null takes 16 bits on a GPU."),
    "max_steps": ("800", "The run makes this many optimizer steps, whatever the number of devices."),
    "max_epochs": ("null", "The run makes this many passes over the instance images, rounded up to a whole step."),
}
