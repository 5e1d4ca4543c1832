"""Measures the data layer. Run it from a checkout, on an idle machine:

    tools/benchmark data_speed WORK_FOLDER [--only index start latents waiting]

index    time and peak memory to index a folder, and shards from another program, at each size
start    time from launching `fit` to its first step, fresh and resumed, on a pack of each size
latents  cached 512 px samples a second on one core, noise included
waiting  the share of a step that `fit` waits for data, from disk and from a server that delays each request

The samples are tiny, so that the cost of each sample shows and not that of its pixels. They stay in WORK_FOLDER
(about 1.5 GB) for the next run; `--only` with no names just makes them.
"""

import argparse
import json
import multiprocessing
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

import torch

from lit_dreambooth.cli.commands import pack
from lit_dreambooth.data.sources.index import INDEX_NAME
from tests.data.fakes import FakeBase, encoded, indexed, picture, prepared, write_tar
from tests.data.servers import http_server

SHAPES = ((32, 32), (48, 32), (32, 48), (64, 32))
DELAY_SECONDS = 0.08


def make_samples(home: Path, count: int) -> None:
    if (home / "pack" / INDEX_NAME).exists():
        return
    (home / "folder").mkdir(parents=True, exist_ok=True)
    for first in range(0, count, 1000):
        members = {}
        for number in range(first, min(first + 1000, count)):
            members[f"{number:09d}.jpg"] = encoded(picture(number, SHAPES[number % len(SHAPES)]), "JPEG")
            members[f"{number:09d}.txt"] = f"a red circle on a blue background, picture number {number}".encode()
        write_tar(home / "foreign" / f"{first // 1000:05d}.tar", members)
        for name, data in members.items():
            (home / "folder" / name).write_bytes(data)
    pack.main([str(home / "folder"), str(home / "pack")])


def index_once(source: Path, cache: str) -> tuple[float, float, float]:
    """Seconds with an empty cache and with a warm one, and the process's peak in MB."""
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        indexed(source, cache_dir=cache)
        seconds.append(time.perf_counter() - started)
    return *seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def measure_index(work: Path, sizes: list[int]) -> None:
    for kind in ("folder", "foreign"):
        for size in sizes[1:]:
            fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            with fresh, tempfile.TemporaryDirectory(dir=work) as cache:
                cold, warm, peak = fresh.submit(index_once, work / str(size) / kind, cache).result()
            each = cold / size * 1e6
            print(f"index {kind} {size:,}: {cold:.1f} s ({each:.0f} us a sample), again {warm:.2f} s, {peak:.0f} MB")


def fit(source: Path | str, run: Path, steps: int, *keys: str) -> tuple[float, dict]:
    """The whole command's seconds, and its report."""
    command = [sys.executable, "-m", "lit_dreambooth", "fit", "--model.base=demo:base", "--trainer.accelerator=cpu"]
    command += [f"--data.instance_data={source}", f"--data.cache_dir={run}-cache", f"--output_dir={run}"]
    started = time.perf_counter()
    done = subprocess.run([*command, f"--trainer.max_steps={steps}", *keys], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - started, json.loads((run / "report.json").read_text())


def measure_start(work: Path, sizes: list[int]) -> None:
    """A run of one step, then the same run with one more. Both times include the export that ends a run."""
    for size in sizes:
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            source, run = work / str(size) / "pack", Path(scratch, "run")
            (fresh, report), (resumed, _) = (fit(source, run, steps, "--data.global_batch_size=4") for steps in (1, 2))
        peak = report["peak_memory_bytes"] / 1e6
        print(f"start {size:,}: first step {fresh:.1f} s, resume {resumed:.1f} s, {peak:.0f} MB")


class FullSizeBase(FakeBase):
    """Gives tensors of SD 1.5's sizes at no cost."""

    latent_channels, downscale, token_limit, caption_bytes = 4, 8, 75, 77 * 768 * 2

    def encode_image(self, pixels: torch.Tensor) -> torch.Tensor:
        return torch.randn(8, pixels.shape[0] // 8, pixels.shape[1] // 8)

    def encode_caption(self, caption: str) -> dict[str, torch.Tensor]:
        return {"hidden": torch.randn(77, 768).half()}


def measure_latents(work: Path, sizes: list[int]) -> None:
    """2,000 images, each with its own caption: far more than the loader keeps in memory."""
    source, cache = work / str(sizes[-1]) / "pack" / "{000000..000001}.tar", work / "latents"
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    for batch in (1, 4, 16):
        keys = {"resolution": 512, "cache": "on", "cache_dir": str(cache), "instance_prompt": None}
        steps, rates = 4000 // batch, []
        data = prepared(source, FullSizeBase(), steps=(0, steps), global_batch_size=batch, **keys)
        for _ in range(3):
            started = time.perf_counter()
            count = sum(len(one.keys) for step in islice(data.train_dataloader(), steps) for one in step.micro_batches)
            rates.append(count / (time.perf_counter() - started))
        data.teardown("fit")
        print(f"latents, batch {batch}: {', '.join(f'{rate:,.0f}' for rate in rates)} samples/s on one core")
    os.sched_setaffinity(0, cores)
    shutil.rmtree(cache)


def measure_waiting(work: Path, sizes: list[int]) -> None:
    home = work / str(sizes[1])
    with http_server(home, delay=DELAY_SECONDS) as server:
        cases = {"disk, cached": (home, "on"), "disk": (home, "off"), "server": (server.url, "off")}
        for name, (place, cache) in cases.items():
            with tempfile.TemporaryDirectory(dir=work) as scratch:
                keys = ("--data.global_batch_size=4", f"--data.cache={cache}")
                report = fit(f"{place}/pack", Path(scratch, "run"), 80, *keys)[1]
            print(
                f"waiting, {name}: {report['data_wait_share']:.2%} of a {report['seconds_per_step'] * 1e3:.0f} ms step"
            )


def main() -> None:
    parts = {"index": measure_index, "start": measure_start, "latents": measure_latents, "waiting": measure_waiting}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--only", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--sizes", nargs=3, type=int, default=[100, 10_000, 100_000])
    arguments = parser.parse_args()
    work = arguments.work.absolute()
    for size in arguments.sizes:
        make_samples(work / str(size), size)
    for name in arguments.only:
        parts[name](work, arguments.sizes)


if __name__ == "__main__":
    main()
