"""Times one host against two, on a link so slow that diffusers' script exchanges 100 times as long as it computes.

    tools/benchmark two_hosts WORK_FOLDER --script PATH/TO/train_dreambooth.py [--plot scaling.png]

A host is one core, and tools/rigs/slow-link joins two. Each trains all weights of a 34 M-weight UNet and its text
encoder on one instance and one class image a step. The script needs torchvision.
"""

import argparse
import json
import statistics
from pathlib import Path

import timed_steps
from contestants import Task, model_folder, photo_folders
from lit_dreambooth.parallel.sync.cost import PERIODS
from timed_steps import on_one_core, on_two_hosts

WARM_UP = 3
STEPS = 10 * max(PERIODS)
"""The last of these includes the average with which a run ends."""
PAYLOAD_SHARE = 0.95
"""Of the link's bits; the rest are packet headers."""


def rate_for(size: int, seconds: float) -> str:
    """Gives the rate of a link that carries so many bytes in that time."""
    return f"{size * 8 / PAYLOAD_SHARE / seconds / 1e6:.3g}mbit"


def plot(speeds: dict[str, float], rate: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7.5, 3.4), dpi=110, layout="constrained")
    axes = figure.subplots()
    colours = ["#9aa0a6" if name.startswith("diffusers") else "#2f6fdb" for name in speeds]
    axes.bar_label(axes.barh(list(speeds), list(speeds.values()), color=colours), fmt="%.2f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set(xlabel="images a second", title=f"Two one-core hosts on a {rate} link")
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", type=Path, metavar="WORK_FOLDER")
    parser.add_argument("--script", type=Path, help="without it, an unthrottled link is timed instead")
    parser.add_argument("--photos", type=Path, help="a folder of photos (default: five drawn ones)")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--ratio", type=float, default=100, help="the script's exchange, over its computing")
    args = parser.parse_args()
    work = args.work.absolute()
    base = model_folder(work, "small")
    task = Task(base, *photo_folders(work, args.photos), work / "out", 256, 0, train_text_encoder=True)

    def script(rate: str | None, steps: int) -> float:
        warm_up = 1 if rate else WARM_UP  # A step on that link takes minutes.
        command = task.fresh(steps=warm_up + steps).diffusers(args.script)
        timing = timed_steps.run(command, on_two_hosts(rate) if rate else on_one_core(), ACCELERATE_USE_CPU="true")
        return (4 if rate else 2) / statistics.mean(timing.steps(warm_up))

    def ours(rate: str | None, steps: int, sync: str = "exact", resolution: int = 256) -> float:
        command = task.fresh(steps=WARM_UP + steps, resolution=resolution).ours(2 if rate else 1, sync=sync)
        timing = timed_steps.run(command, on_two_hosts(rate) if rate else on_one_core())
        print(*(line for line in timing.log.splitlines() if line.startswith("sync:")), end="\n" * (sync == "auto"))
        seconds = timing.steps(WARM_UP)
        print(f"Steps: median {statistics.median(seconds):.2f} s, last {seconds[-1]:.1f} s, all {sum(seconds):.0f} s")
        return (4 if rate else 2) / statistics.mean(seconds)

    if not args.script:
        one, two = ours(None, 3, resolution=512), ours("none", 3, resolution=512)
        print(f"Unthrottled at 512 px, exact: {one:.2f} images/s on 1 host, {two:.2f} on 2: {two / one:.2f} times")
        return
    speeds = {"diffusers, 1 host": script(None, 16)}
    gradient_bytes = sum(file.stat().st_size for part in ("unet", "text_encoder") for file in base.glob(f"{part}/*"))
    rate = rate_for(gradient_bytes, args.ratio * 2 / speeds["diffusers, 1 host"])
    before = ours(None, 24)
    print(f"One host: {before:.2f} images/s. The link has {rate}.", flush=True)
    speeds["ours, 2 hosts, auto"] = ours(rate, STEPS, "auto")
    chosen = json.loads((task.out / "report.json").read_text())
    speeds["ours, 1 host"] = statistics.harmonic_mean([before, ours(None, 24)])
    print(f"At {rate}: {speeds}", flush=True)
    speeds["diffusers, 2 hosts"] = script(rate, 1)
    speeds = dict(sorted(speeds.items()))

    exchange = 2 * speeds["diffusers, 1 host"] / speeds["diffusers, 2 hosts"] - 1
    print(f"At {rate}, with {gradient_bytes / 1e6:.0f} MB of gradients, the script exchanges {exchange:.1f} x as long.")
    for name, speed in speeds.items():
        ratios = speed / speeds["ours, 1 host"], speed / speeds["diffusers, 2 hosts"]
        print(f"| {name} | {speed:.2f} images/s | {ratios[0]:.2f} x our 1 host | {ratios[1]:.1f} x the script's 2 |")
    print(f"auto chose {chosen['sync']}, period {chosen.get('sync_period')}", flush=True)
    if args.plot:
        plot(speeds, rate, args.plot)


if __name__ == "__main__":
    main()
