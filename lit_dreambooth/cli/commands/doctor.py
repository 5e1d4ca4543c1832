"""`lit-dreambooth doctor`: checks and predicts, and trains nothing."""

import json
from collections.abc import Iterator
from dataclasses import replace

import torch.distributed as dist

from lit_dreambooth.cli.commands import parsers
from lit_dreambooth.cli.elsewhere import build_for
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.cli.prescription import Prescriber
from lit_dreambooth.clusters import hardware, launch
from lit_dreambooth.doctor.findings import Doctor
from lit_dreambooth.doctor.speed import Findings, Hardware
from lit_dreambooth.errors import UserError
from lit_dreambooth.job.run_trainer import RunTrainer
from lit_dreambooth.parallel import children
from lit_dreambooth.parallel.sync.cost import Link
from lit_dreambooth.planning import advice
from lit_dreambooth.system import gpu
from lit_dreambooth.system.console import duration, gigabytes, memory_size, printable, stdout_kept_clean


def _speed_lines(speed: Findings, count: int) -> Iterator[str]:
    alone = speed["one_device_images_per_second"]
    yield f"Speed:    a device computes {speed['compute_seconds']:.3g} s a step. One alone makes {alone:.3g} images/s"
    for mode in speed.get("by_sync", {}).values():
        yield (
            f"  {mode['settings']:<34}{mode['images_per_second']:>8.3g} images/s  {mode['seconds_per_step']:>7.3g} s "
            f"a step  {mode['communication_share']:>4.0%} communication"
        )
    if split := speed.get("split"):
        larger = split["larger_batch"]
        yield (
            f"  Splitting each image over {split['context_parallel_size']} devices: {speed['images_per_second']:.3g} "
            f"images/s, {speed['seconds_per_step']:.3g} s a step, {speed['communication_share']:.0%} communication. "
            f"Each sends {gigabytes(split['bytes_per_step'])} a step."
        )
        yield f"  In its place, {larger['settings']}: {larger['images_per_second']:.3g} images/s, and another model."
    if "pays" in speed:
        now = speed["images_per_second"]
        but = "" if speed["pays"] else ", which wastes much of them"
        yield f"  {count} devices are {now / alone:.2f} times as fast as one{but}: {now:.3g} images/s."
        yield from (f"    {line}" for line in speed.get("fixes", ()))


def _lines(found: Findings) -> Iterator[str]:
    devices = found["devices"]
    size = f" of {memory_size(devices['memory_bytes'])}" if devices["memory_bytes"] else ""
    nodes = f" on {devices['nodes']} nodes" if devices["nodes"] > 1 else ""
    yield f"Torch:    {devices['torch']}; it sees {', '.join(devices['gpus_seen']) or 'no GPU'}"
    yield f"Devices:  {devices['count']} x {devices['kind']}{size}{nodes}, {devices['precision']}"
    if (split := devices.get("context_parallel_size", 1)) > 1:
        yield f"Split:    {split} devices share each image's tokens"
    if model := found.get("model"):
        yield f"Model:    {model['base']} ({model['family']})"
    if data := found.get("data"):
        yield f"Data:     {'; '.join(data['summary'])}"
        yield f"Cache:    about {gigabytes(data['cache_bytes'])}"
    yield f"Output:   {found['output']['location']} {'can' if found['output']['writable'] else 'cannot'} be written"
    yield from (found.get("plan") or {}).get("lines", ())
    if memory := found.get("memory"):
        verdict = {True: ": it fits", False: ": it will run out of memory", None: ""}[memory["fits"]]
        peak = memory_size(memory["peak_bytes"])
        count = memory["micro_batch_size"]
        yield f"Memory:   about {peak} a device with {memory['strategy']} and {count} in a pass{verdict}"
        if memory["graph_bytes"]:
            yield f"          CUDA graphs take about {memory_size(memory['graph_bytes'])} beside that."
        for name, peak in memory["by_strategy"].items() if devices["count"] > 1 else ():
            on_host = memory["host_bytes_by_strategy"].get(name)
            yield f"  {name:<34}{memory_size(peak):>9}" + (f", and {memory_size(on_host)} of RAM" if on_host else "")
        if devices["count"] == 1 and not (found.get("plan") or {}).get("offload_blocks"):
            yield from (f"RAM:      about {memory_size(size)}" for size in memory["host_bytes_by_strategy"].values())
        yield from (f"  Fits: {fix['settings']}: about {memory_size(fix['peak_bytes'])}" for fix in memory["fixes"])
    yield from (f"Link:     {Link(**one)} ({name})" for name, one in found.get("links", {}).items())
    if found.get("speed"):
        yield from _speed_lines(found["speed"], devices["count"])
    yield from (f"Note:     {note}" for note in found["notes"])
    if advised := found["advised"]:
        if advised["total_seconds"]:
            parts = ", ".join(f"{name} {duration(spent)}" for name, spent in advised["seconds_by_activity"].items())
            yield f"Time:     about {duration(advised['total_seconds'])} for the command below: {parts}"
        yield f"Use:      {advised['command']}"


def _advise(found: Findings, prescriber: Prescriber, counted_flags: list[str]) -> None:
    """Adds the command to use, and takes out each fix that `fit` would refuse or that would not fit."""
    best = prescriber.best() if "memory" in found else None
    found |= {"settings": best.flags if best else "", "advised": None}
    if best:
        speed = best.found.get("speed") or {}
        found["advised"] = {
            "command": prescriber.command(best, counted_flags),
            "peak_bytes": best.found["memory"]["peak_bytes"],
            "total_seconds": speed.get("total_seconds"),
            "seconds_by_activity": speed.get("seconds_by_activity"),
        }
        if not speed.get("pays", True):
            found["notes"].append("No setting is predicted to use all these devices well. Use fewer, if they cost you.")
    if memory := found.get("memory"):
        memory["fixes"] = [fix for fix in memory["fixes"] if prescriber.holds(fix["settings"])]
        if not best and not found["problems"]:
            found["problems"] += advice.memory_lines([])
    if speed := found.get("speed"):
        speed["fixes"] = [fix["line"] for fix in speed.get("fixes", ()) if prescriber.holds(fix["settings"])]


def main(argv: list[str]) -> None:
    own, rest = parsers.doctor().parse_known_args(argv)
    children.follow_parent()
    parsed = DreamBoothCLI(rest, "doctor")
    problems = []
    asked = parsed.config.trainer
    if asked.accelerator in ("tpu", "xla"):
        raise UserError("doctor has no predictions for TPUs. Run `fit` with a small trainer.max_steps.")
    kind = "cpu" if asked.accelerator == "cpu" else "cuda"
    if own.gpu and kind == "cpu":
        raise UserError("--gpu names a GPU, but trainer.accelerator is cpu. Set it to auto.")
    at_hand = not own.gpu
    try:
        hardware.accelerator(asked.accelerator)
    except UserError as error:
        at_hand = False
        if not (own.gpu or own.device_memory or own.device_count or own.step_seconds):
            problems.append(f"{error} For GPUs elsewhere, give --gpu and --device_count.")
    count = own.device_count
    if count is None:
        on_node = (
            len(hardware.devices(hardware.accelerator(asked.accelerator), asked.devices))
            if at_hand
            else hardware.count(1 if (problems or own.gpu) and asked.devices == "auto" else asked.devices)
        )
        count = on_node * asked.num_nodes
    if count % asked.num_nodes:
        raise UserError(f"--device_count {count} does not divide over trainer.num_nodes {asked.num_nodes}.")
    together = at_hand and not own.device_count and (asked.num_nodes == 1 or launch.is_launched())
    meant = Hardware(
        kind=kind,
        devices=count,
        nodes=asked.num_nodes,
        at_hand=at_hand,
        memory=own.device_memory or (own.gpu.memory if own.gpu else None),
        link=own.link_speed,
        step_seconds=own.step_seconds,
        started=together,
        host_memory=own.host_memory,
        card=own.gpu,
        has_bf16=own.gpu is None or own.gpu.capability >= gpu.FIRST_WITH_BF16,
    )
    trainer: RunTrainer
    if together:
        trainer = parsed.build()
    elif at_hand:
        trainer = parsed.build(joins_cluster=False, devices=1, num_nodes=1)
    else:
        trainer = build_for(parsed, meant)
    if at_hand and gpu.is_gpu(trainer.parallel.root_device):
        meant = replace(meant, has_bf16=gpu.has_bf16(trainer.parallel.root_device))
    if at_hand and not meant.memory:
        meant = replace(meant, memory=trainer.sizing.device_memory)
    doctor = Doctor(trainer, meant, list(problems))

    def examine() -> Findings:
        if together:
            trainer.parallel.setup_environment()
        return doctor.examine()

    try:
        launcher = trainer.parallel.launcher if together else None
        with stdout_kept_clean():
            found = launcher.launch(examine) if launcher else examine()
        if dist.is_initialized():
            trainer.parallel.ranks.share(None)
            dist.destroy_process_group()
    finally:
        children.end(grace=10)
    if trainer.parallel.ranks.rank == 0:
        on_node = count // asked.num_nodes
        is_counted = own.device_count and str(asked.devices) != str(on_node)
        with stdout_kept_clean():
            _advise(
                found,
                Prescriber(rest, doctor, found, problems),
                ["--trainer.devices", str(on_node)] if is_counted else [],
            )
        print(printable(json.dumps(found, indent=2) if own.json else "\n".join(_lines(found))), flush=True)
    if found["problems"]:
        raise UserError("\n".join(found["problems"]))
