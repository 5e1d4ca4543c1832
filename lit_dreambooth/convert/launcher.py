"""accelerate's YAML and flags, and torchrun's: the devices, the strategy and the precision."""

from collections.abc import Mapping
from typing import Any

from lit_dreambooth.convert.draft import Draft, ForeignOptions, switch, whole

PRECISIONS = {"no": "32-true", "False": "32-true", "fp16": "16-mixed", "bf16": "bf16-mixed"}
NOT_NEEDED = {
    "compute_environment debug downcast_bf16 main_training_function same_network rdzv_backend tpu_env tpu_use_cluster "
    "tpu_use_sudo enable_cpu_affinity num_cpu_threads_per_process command_file commands tpu_name tpu_zone standalone "
    "multi_gpu quiet": "it concerns the launcher alone",
    "machine_rank node_rank main_process_ip main_process_port master_addr master_port rdzv_endpoint rdzv_id": (
        "srun or torchrun tells each node its place"
    ),
    "zero3_init_flag zero3_save_16bit_model deepspeed_multinode_launcher fsdp_auto_wrap_policy fsdp_backward_prefetch "
    "fsdp_backward_prefetch_policy fsdp_cpu_ram_efficient_loading fsdp_forward_prefetch fsdp_state_dict_type "
    "fsdp_sync_module_states fsdp_transformer_layer_cls_to_wrap fsdp_use_orig_params fsdp_version "
    "fsdp_min_num_params": ("models are loaded, sharded and saved block by block"),
    "gradient_accumulation_steps gradient_clipping megatron_lm_gradient_clipping megatron_lm_num_micro_batches": (
        "the training command's batch and clipping hold"
    ),
    "megatron_lm_pp_degree megatron_lm_tp_degree megatron_lm_use_distributed_optimizer": "FSDP takes its place",
}
NOT_SUPPORTED = {"deepspeed_config_file": "DeepSpeed's own JSON is not read. Check trainer.strategy against it"}
WHY_FSDP = (
    "Megatron-LM splits only its own language models; it cannot split a UNet, whose skip connections cross every "
    "pipeline stage. FSDP gives each GPU its share of the weights, gradients, optimizer and EMA: of SD 1.5's 17 GB, "
    "4.3 GB on each of four cards. `lit-dreambooth doctor --device_memory 16GB` checks your own."
)
WHY_PIPELINE = (
    "Megatron-LM splits only its own language models. Here trainer.strategy: pipeline gives each GPU a run of the "
    "transformer's blocks, and fsdp gives each a share of every block."
)
OFFER_PIPELINE = (
    "All of a transformer's gradients will cross between the machines in each step. On a slow link, trainer.strategy: "
    "pipeline gives the same model and sends only activations. `lit-dreambooth doctor` compares them."
)
_STRATEGY_FLAGS = {
    "use_deepspeed": "DEEPSPEED",
    "deepspeed": "DEEPSPEED",
    "use_fsdp": "FSDP",
    "use_megatron_lm": "MEGATRON_LM",
}
"""Each of these flags stands for a value of distributed_type, and overrides it."""


def flatten(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Moves the keys of a file's sections to the top, where the command line's flags have them."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and value:
            flat.update(value)
        else:
            flat[str(name)] = value
    return flat


def _deepspeed(given: ForeignOptions, draft: Draft) -> None:
    stage = given.get("zero_stage", whole)
    names = ("offload_optimizer_device", "offload_param_device")
    offload_devices = {given.get(name, str) for name in names}
    if not stage:
        strategy = "ddp"
    elif offload_devices & {"cpu", "nvme"}:
        strategy = f"deepspeed_stage_{stage}_offload"
    else:
        strategy = f"deepspeed_stage_{stage}"
    draft.set("trainer.strategy", strategy, given.source("distributed_type", "zero_stage", *_STRATEGY_FLAGS, *names))


def _fsdp(given: ForeignOptions, draft: Draft) -> None:
    names = ("fsdp_sharding_strategy", "fsdp_reshard_after_forward")
    sharding = " ".join(str(given.get(name, str)) for name in names)
    offloads = given.get("fsdp_offload_params", switch)
    if "NO_SHARD" in sharding:
        strategy = "ddp"
    elif offloads:
        strategy = "fsdp_offload"
    elif "HYBRID" in sharding:
        strategy = "fsdp_hybrid"
    else:
        strategy = "fsdp"
    source = given.source("distributed_type", "fsdp_offload_params", *_STRATEGY_FLAGS, *names)
    draft.set("trainer.strategy", strategy, source)


def _strategy(given: ForeignOptions, draft: Draft, suits_pipeline: bool) -> None:
    from_flags = [kind for flag, kind in _STRATEGY_FLAGS.items() if given.get(flag, switch)]
    from_file = given.get("distributed_type", str)
    kind = from_flags[0] if from_flags else from_file
    source = given.source("distributed_type", *_STRATEGY_FLAGS)
    if kind == "DEEPSPEED":
        _deepspeed(given, draft)
    elif kind == "FSDP":
        _fsdp(given, draft)
    elif kind == "MEGATRON_LM" and suits_pipeline:
        stages = given.get("megatron_lm_pp_degree", whole) or 1
        draft.set("trainer.strategy", "pipeline" if stages > 1 else "fsdp", f"{source}: see above")
        draft.notes.append(WHY_PIPELINE)
    elif kind == "MEGATRON_LM":
        draft.set("trainer.strategy", "fsdp", f"{source}: see above")
        draft.notes.append(WHY_FSDP)
    elif kind in ("XLA", "TPU"):
        draft.set("trainer.accelerator", "tpu", source)
    elif kind == "MULTI_CPU":
        draft.set("trainer.accelerator", "cpu", source)
    elif "distributed_type" in given.given:
        draft.skip("distributed_type", "several devices train with DDP unless told otherwise")
    for name in ("fsdp_activation_checkpointing", "megatron_lm_recompute_activations"):
        if given.get(name, switch):
            draft.set("model.gradient_checkpointing", True, name)


def _gpu_ids(given: ForeignOptions) -> list[int]:
    from_option = given.get("gpu_ids", str)
    from_variable = given.get("CUDA_VISIBLE_DEVICES", str)
    words = (from_option or from_variable or "").strip("[]").split(",")
    return [int(word) for word in words if word.strip().isdigit()]


def _processes(given: ForeignOptions, nodes: int, gpu_ids: list[int]) -> int:
    total = given.get("num_processes", whole)
    if total:
        return total
    on_node = given.get("nproc_per_node", whole)
    if not on_node and "multi_gpu" in given.given:
        on_node = len(gpu_ids)
    return nodes * (on_node or 1)


def convert(settings: Mapping[str, Any], draft: Draft, suits_pipeline: bool = False) -> int:
    """Sets the keys under `trainer`, and returns the number of processes."""
    given = ForeignOptions(draft, settings, {"zero_stage": 2})
    nodes = given.get("num_machines", whole) or given.get("nnodes", whole) or 1
    ids = _gpu_ids(given)
    processes = _processes(given, nodes, ids)
    on_node = max(processes // nodes, 1)
    if ids or processes > 1:
        # A count says the same as a list of the first GPUs, and is shorter.
        needs_list = len(ids) >= on_node and ids[:on_node] != list(range(on_node))
        devices = ids[:on_node] if needs_list else on_node
        draft.set(
            "trainer.devices",
            devices,
            given.source("num_processes", "nproc_per_node", "gpu_ids", "CUDA_VISIBLE_DEVICES"),
        )
    elif "multi_gpu" in settings or "accelerate" in settings:
        draft.notes.append("No number of processes was given, so the batch is one GPU's. Give accelerate's YAML too.")
    given.get("accelerate", switch)  # This only records who launched, so `finish` must not list it.
    if nodes > 1:
        draft.set("trainer.num_nodes", nodes, given.source("num_machines", "nnodes"))
    if given.get("use_cpu", switch) or given.get("cpu", switch):
        draft.set("trainer.accelerator", "cpu", given.source("use_cpu", "cpu"))
    if str(given.get("dynamo_backend", str)).lower() not in ("none", "no", "false"):
        draft.set("model.compile", True, "dynamo_backend")
    precision(given, draft)
    _strategy(given, draft, suits_pipeline)
    given.finish(NOT_NEEDED, NOT_SUPPORTED)
    return nodes * on_node


def precision(given: ForeignOptions, draft: Draft) -> None:
    """Sets trainer.precision. The trainer's own flag, read later, overrides the launcher's."""
    name = given.get("mixed_precision", str)
    if name in PRECISIONS:
        draft.set("trainer.precision", PRECISIONS[name], given.source("mixed_precision"))
    elif name:
        given.refuse("mixed_precision", "training is in fp32, fp16 or bf16")
    elif not draft.get("trainer.precision"):
        draft.set(
            "trainer.precision", "32-true", "that trainer's default; null takes 16 bits on a GPU, which is faster"
        )
