"""Lightning's keys, for the help and the checks that do not wait for Lightning's import."""

SEED_HELP = "The plan, the noise and a LoRA's first weights follow from this seed."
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
"""Most runs need these. Each has its default and its meaning here."""
OTHER_KEYS = """
    logger callbacks fast_dev_run min_epochs min_steps max_time limit_train_batches limit_val_batches limit_test_batches
    limit_predict_batches overfit_batches val_check_interval check_val_every_n_epoch num_sanity_val_steps
    log_every_n_steps enable_checkpointing enable_progress_bar enable_model_summary accumulate_grad_batches
    gradient_clip_val gradient_clip_algorithm deterministic benchmark inference_mode use_distributed_sampler profiler
    detect_anomaly barebones plugins sync_batchnorm reload_dataloaders_every_n_epochs default_root_dir
    enable_autolog_hparams model_registry
"""
KEYS = (*COMMON_KEYS, *OTHER_KEYS.split())
