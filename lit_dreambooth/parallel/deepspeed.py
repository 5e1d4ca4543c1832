"""DeepSpeed's ZeRO stages. Its engine wraps the network alone, and is called once per pass."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Literal

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.optim import Optimizer

from lit_dreambooth.families.inputs import Inputs
from lit_dreambooth.parallel.precision import STEPS_BEFORE_GROWTH
from lit_dreambooth.parallel.sharded import Sharded
from lit_dreambooth.parallel.strategy import State
from lit_dreambooth.parallel.traits import Traits
from lit_dreambooth.storage.tensorfile import Lazy
from lit_dreambooth.system import console, gpu, pinning
from lit_dreambooth.weights.components import fill

_NEVER = 10**12


class DeepSpeed(Sharded, DDPStrategy):
    """ZeRO splits the optimizer's state (stage 1), also the gradients (2), and also the weights (3).

    Args:
        stage: The ZeRO stage to train with, from 1 to 3.
        offload_optimizer: Keep the optimizer's state, and step it, on the host.
        offload_parameters: Keep the weights' shards on the host. This works in stage 3 only.
        process_group_backend: The backend of torch.distributed to use. With null, GPUs use NCCL and CPUs use gloo.
    """

    can_split_images = True

    # Lightning's DeepSpeedStrategy is no base for this: it refuses the CPU, runs a whole step in one call of the
    # engine, and builds the model under zero.Init. DDPStrategy, its own base, gives the launcher and the group.

    def __init__(
        self,
        stage: Literal[1, 2, 3] = 2,
        offload_optimizer: bool = False,
        offload_parameters: bool = False,
        process_group_backend: str | None = None,
    ) -> None:
        DDPStrategy.__init__(self, process_group_backend=process_group_backend)
        self.stage = stage
        self.offload_optimizer = offload_optimizer
        self.offload_parameters = offload_parameters
        self._linked = False
        self._local_rank: int | None = None
        self.label = Traits("deepspeed", stage, offloads=offload_optimizer or offload_parameters).label

    @property
    def local_rank(self) -> int:
        return super().local_rank if self._local_rank is None else self._local_rank

    def setup_environment(self) -> None:
        super().setup_environment()
        # DeepSpeed reads LOCAL_RANK as the card's index all through a run, and Lightning as a place in its list of
        # cards. The variable goes to DeepSpeed, and Lightning's value is kept here.
        self._local_rank = self.local_rank
        places = {"RANK": self.global_rank, "WORLD_SIZE": self.world_size, "LOCAL_RANK": self.root_device.index or 0}
        os.environ.update({name: str(value) for name, value in places.items()}, DS_ACCELERATOR=self.root_device.type)
        import deepspeed

        console.quiet_libraries()
        if self.root_device.type == "cpu":
            # Its shared-memory collectives are compiled on first use, and assume that all ranks share a machine.
            vars(import_module("deepspeed.comm.torch"))["build_shm_op"] = lambda: None
        deepspeed.init_distributed(self.process_group_backend, auto_mpi_discovery=False, timeout=self.timeout)

    def _config(self, block_size: int) -> dict[str, Any]:
        """DeepSpeed's default buffers hold 500 M weights, more than a shard of our models. Ours hold a block."""
        host = {"device": "cpu", "pin_memory": gpu.is_gpu(self.root_device) and pinning.is_unlimited()}
        bucket = block_size // 2
        zero: dict[str, Any] = {
            "stage": self.stage,
            "reduce_bucket_size": bucket,
            "allgather_bucket_size": 2 * bucket,
            "overlap_comm": False,
            "sub_group_size": bucket,
            "stage3_prefetch_bucket_size": bucket,
            "stage3_max_live_parameters": block_size,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": min(10_000, block_size // 1000),
        }
        if self.offload_optimizer:
            zero["offload_optimizer"] = host
        if self.offload_parameters:
            zero["offload_param"] = host
        # The batch, its accumulation and the clipping are set for each step, so the values here only have to be valid.
        return {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": 0.0,
            "steps_per_print": _NEVER,
            "zero_optimization": zero,
            "zero_allow_untested_optimizer": True,
            "zero_force_ds_cpu_optimizer": False,
            "bf16": {"enabled": self.mixed.dtype == torch.bfloat16},
            "fp16": {"enabled": self.mixed.dtype == torch.float16, "loss_scale_window": STEPS_BEFORE_GROWTH},
        }

    def load(self, network: nn.Module, weights: Mapping[str, Lazy], blocks: list[nn.Module]) -> None:
        import deepspeed

        self._network = network
        self._weights = weights
        sizes = [sum(p.numel() for p in block.parameters()) for block in blocks]
        self._settings = self._config(max(sizes))
        # In 16 bits the engine computes with 16-bit weights, and keeps the fp32 ones in the optimizer's shards.
        network.to(self.mixed.dtype)
        prefixes = {module: f"{name}." if name else "" for name, module in network.named_modules()}
        for block in (*blocks, network):
            empty = [name for name, parameter in block.named_parameters() if parameter.is_meta]
            fill(block, {name: weights[prefixes[block] + name] for name in empty}, self.root_device)
            if self.stage == 3:
                remote = "cpu" if self.offload_parameters else None
                deepspeed.zero.Init(
                    block, remote_device=remote, config_dict_or_path=self._settings, dtype=self.mixed.dtype
                )
        for buffer in network.buffers():
            buffer.data = buffer.to(self.root_device)

    def setup(self, trainer: Trainer) -> None:
        import deepspeed

        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        self.setup_optimizers(trainer)
        self.engine, self.zero, _, _ = deepspeed.initialize(
            model=self._network, optimizer=self.optimizer, config=self._settings, dist_init_required=False
        )
        if self.mixed.dtype != torch.float32:
            for name, parameter in self._network.named_parameters():
                if parameter.requires_grad:  # Its fp32 copy was made from rounded weights.
                    self._set_weight(parameter, self._weights[name].load().float())
        elif self.stage == 3 and self.offload_optimizer == self.offload_parameters:
            # In fp32 the optimizer's copy of a shard equals the shard.
            pairs = zip(self.zero.fp32_partitioned_groups_flat, self.zero.fp16_partitioned_groups_flat, strict=True)
            for copy, shard in pairs:
                copy.data = shard.data

    def forward(self, network: nn.Module, inputs: Inputs) -> Tensor:
        return self.engine(inputs)

    @contextmanager
    def one_pass(self, last: bool) -> Iterator[None]:
        self.engine.set_gradient_accumulation_boundary(last)
        yield
        if not last:
            self.engine.step()  # It only counts the pass.

    @property
    def loss_factor(self) -> float:
        return self.world_size / self.exchange.size

    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        self.engine.backward(closure_loss)
        return closure_loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        self.zero.clip_grad = kwargs["max_norm"] or 0.0
        self.engine.step()
        norm = self.engine.get_global_grad_norm()  # It is None or 0 until a step has been made.
        if not isinstance(norm, Tensor) or norm.is_cpu:
            return torch.full((), float(norm or torch.nan), device=self.root_device)
        return torch.where(norm == 0, torch.nan, norm.float())

    # ---- State. The optimizer holds flat fp32 shards, each of many parameters. ----

    def _shape(self, parameter: nn.Parameter) -> tuple[int, ...]:
        return tuple(getattr(parameter, "ds_shape", parameter.shape))

    def _flat_shards(self) -> list[Tensor]:
        return list(
            self.zero.fp32_partitioned_groups_flat if self.stage == 3 else self.zero.single_partition_of_fp32_groups
        )

    def _my_part(self, parameter: Any, whole: Tensor) -> Tensor:
        """Returns this rank's shard of a tensor. Stage 3 pads shards, which DeepSpeed's own setters overlook."""
        size = parameter.ds_tensor.ds_numel
        start = self.global_rank * size
        part = whole.reshape(-1)[start : start + size]
        return nn.functional.pad(part, (0, size - len(part)))

    def get_weight(self, parameter: nn.Parameter) -> Lazy:
        from deepspeed.utils import safe_get_full_fp32_param

        return Lazy(self._shape(parameter), torch.float32, lambda: safe_get_full_fp32_param(parameter))

    def _set_weight(self, parameter: Any, value: Tensor) -> None:
        from deepspeed.utils import safe_set_full_fp32_param, safe_set_local_fp32_param

        if self.stage == 3:
            part = self._my_part(parameter, value)
            safe_set_local_fp32_param(parameter, part)
            parameter.ds_tensor.data.copy_(part)
        else:
            safe_set_full_fp32_param(parameter, value)
            parameter.data.copy_(value)

    def _link_state(self) -> None:
        """Stages 1 and 2 point parameters at their state after the first group's step, when the others have none."""
        if self.stage < 3 and not self._linked and any(self.optimizer.state.values()):
            self._linked = True
            self.zero._hp_optimizer_states_linked = False
            self.zero._lazy_init_hp_params_optimizer_state()

    def get_state(self, parameter: nn.Parameter) -> State:
        from deepspeed.utils import safe_get_full_optimizer_state

        self._link_state()

        def read(key: str, value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.ndim == 0:
                return Lazy.of(value)
            return Lazy(self._shape(parameter), value.dtype, lambda: safe_get_full_optimizer_state(parameter, key))

        # All shards have the same keys and scalars, so the first stands for them.
        shard_state = self.optimizer.state.get(self._flat_shards()[0], {})
        return {key: read(key, value) for key, value in shard_state.items()}

    def set_states(self, states: Mapping[nn.Parameter, State]) -> None:
        from deepspeed.utils import safe_set_full_optimizer_state, safe_set_local_optimizer_state

        example = next(iter(states.values()))
        per_weight = [key for key, value in example.items() if isinstance(value, Lazy) and value.shape]
        # DeepSpeed's setters write into state that exists, so each shard first gets zeros.
        for shard in self._flat_shards() if example else []:
            for key, value in example.items():
                if isinstance(value, Lazy):
                    value = torch.zeros_like(shard) if key in per_weight else value.load().to(shard.device)
                self.optimizer.state[shard][key] = value
        self._link_state()
        for parameter, state in states.items():
            for key in per_weight:
                if self.stage == 3:
                    safe_set_local_optimizer_state(parameter, self._my_part(parameter, state[key].load()), key)
                else:
                    safe_set_full_optimizer_state(parameter, state[key].load(), key)

    def get_scaling(self) -> dict[str, Tensor]:
        if self.mixed.dtype != torch.float16:
            return {}
        scaler = self.zero.loss_scaler
        values = {"scale": scaler.cur_scale, "good_steps": scaler.cur_iter - scaler.last_overflow_iter - 1}
        return {name: torch.tensor(float(value)) for name, value in values.items()}

    def set_scaling(self, scaling: Mapping[str, Tensor]) -> None:
        if scaling and self.mixed.dtype == torch.float16:
            scaler = self.zero.loss_scaler
            scaler.cur_scale = float(scaling["scale"])
            scaler.cur_iter = int(scaling["good_steps"])
