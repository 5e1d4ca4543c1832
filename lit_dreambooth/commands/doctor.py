"""`lit-dreambooth doctor`: checks and predicts, and trains nothing."""

import json
from collections.abc import Iterator
from dataclasses import replace

import torch.distributed as dist

from lit_dreambooth import storage
from lit_dreambooth.cli.doctor import Doctor, Findings, Hardware
from lit_dreambooth.cli.lightning_cli import DreamBoothCLI
from lit_dreambooth.clusters import hardware, launch
from lit_dreambooth.commands import parsers
from lit_dreambooth.commands.parsers import PREFIXES as PREFIXES
from lit_dreambooth.errors import UserError
from lit_dreambooth.parallel import children
from lit_dreambooth.parallel.cost import Link
from lit_dreambooth.process.console import gigabytes, stdout_kept_clean


def _speed_lines(speed: Findings) -> Iterator[str]:
    alone = speed["one_device_images_per_second"]
    yield f"Speed:    a device computes {speed['compute_seconds']:.3g} s a step. One alone makes {alone:.3g} images/s"
    for mode in speed.get("by_sync", {}).values():
        yield (
            f"  {mode['settings']:<34}{mode['images_per_second']:>8.3g} images/s  {mode['seconds_per_step']:>7.3g} s "
            f"a step  {mode['communication_share']:>4.0%} communication"
        )
    if "pays" in speed:
        verdict = "The added devices pay" if speed["pays"] else "The added devices do not pay"
        now = speed["images_per_second"]
        yield f"  {verdict} as configured: {now:.3g} images/s, {now / alone:.2f} times one device."
        yield from (f"    {line}" for line in speed.get("fixes", ()))


def _lines(found: Findings) -> Iterator[str]:
    devices = found["devices"]
    size = f" of {gigabytes(devices['memory_bytes'])}" if devices["memory_bytes"] else ""
    nodes = f" on {devices['nodes']} nodes" if devices["nodes"] > 1 else ""
    yield f"Torch:    {devices['torch']}; it sees {', '.join(devices['gpus_seen']) or 'no GPU'}"
    yield f"Devices:  {devices['count']} x {devices['kind']}{size}{nodes}, {devices['precision']}"
    if model := found.get("model"):
        yield f"Model:    {model['base']} ({model['family']})"
    if data := found.get("data"):
        yield f"Data:     {'; '.join(data['summary'])}"
        yield f"Cache:    about {gigabytes(data['cache_bytes'])}"
    yield f"Output:   {found['output']['location']} {'can' if found['output']['writable'] else 'cannot'} be written"
    yield from (found.get("plan") or {}).get("lines", ())
    if memory := found.get("memory"):
        verdict = {True: ": it fits", False: ": it will run out of memory", None: ""}[memory["fits"]]
        peak = gigabytes(memory["peak_bytes"])
        count = memory["micro_batch_size"]
        yield f"Memory:   about {peak} a device with {memory['strategy']} and {count} in a pass{verdict}"
        for name, peak in memory["by_strategy"].items() if devices["count"] > 1 else ():
            on_host = memory["host_bytes_by_strategy"].get(name)
            yield f"  {name:<34}{gigabytes(peak):>9}" + (f", and {gigabytes(on_host)} on the host" if on_host else "")
        if devices["count"] == 1 and not (found.get("plan") or {}).get("offload_blocks"):
            yield from (f"Host:     about {gigabytes(size)}" for size in memory["host_bytes_by_strategy"].values())
        yield from (f"  Fits: {fix['settings']}: about {gigabytes(fix['peak_bytes'])}" for fix in memory["fixes"])
    yield from (f"Link:     {Link(**one)} ({name})" for name, one in found.get("links", {}).items())
    if found.get("speed"):
        yield from _speed_lines(found["speed"])
    yield from (f"Note:     {note}" for note in found["notes"])
    if found["settings"]:
        yield f"Use:      {found['settings']}"
    elif not (found.get("speed") or {}).get("pays", True):
        yield "Use:      fewer devices, if they cost you anything. No setting is predicted to make these pay."
    elif not found["problems"]:
        yield "Use:      these settings as they are"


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
        raise UserError("--gpu names a card, but trainer.accelerator is cpu. Set it to auto.")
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
    )
    if together:
        trainer = parsed.build()
    elif at_hand:
        trainer = parsed.build(joins_cluster=False, devices=1, num_nodes=1)
    else:
        trainer = parsed.build_elsewhere()
    if at_hand and not meant.memory:
        meant = replace(meant, memory=trainer.sizing.device_memory)

    def examine() -> Findings:
        if together:
            trainer.parallel.setup_environment()
        return Doctor(trainer, meant, problems).examine()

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
        print(storage.redact(json.dumps(found, indent=2) if own.json else "\n".join(_lines(found))), flush=True)
    if found["problems"]:
        raise UserError("\n".join(found["problems"]))
