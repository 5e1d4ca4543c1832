"""A base model whose outputs tell their inputs, ranks as threads, and small pictures."""

import io
import json
import pickle
import tarfile
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from unittest import mock

import numpy as np
import torch
from PIL import Image

from lit_dreambooth.cli.commands import pack
from lit_dreambooth.data.ranks import OneRank
from lit_dreambooth.data.sources import shards
from lit_dreambooth.datamodule import DreamBoothDataModule


class FakeBase:
    latent_channels = 3
    downscale = 4
    token_limit = 10
    caption_bytes = 12
    has_large_encoder = False
    sees_references = False

    def __init__(self, name="base", trains_text=False):
        self.name, self.trains_text = name, trains_text
        self.images, self.captions, self.seeds, self.threads = 0, [], [], set()

    def image_key(self):
        return self.name

    text_key = generation_key = image_key

    def encode_image(self, pixels):
        self.images += 1
        self.threads.add(threading.current_thread())
        return moments_of(pixels)

    def vae_batch_size(self, size):
        return 1

    def encode_images(self, pixels):
        return torch.stack([self.encode_image(image) for image in pixels])

    def embedding_bytes(self, caption):
        return self.caption_bytes

    def encode_caption(self, caption):
        self.captions.append(caption)
        self.threads.add(threading.current_thread())
        return text_of(caption)

    def tokenize(self, captions):
        return {"ids": torch.tensor([[zlib.crc32(caption.encode())] for caption in captions])}

    def count_tokens(self, caption):
        return len(caption.split())

    def generate(self, prompt, seeds, size):
        self.seeds.append(list(seeds))
        return [picture(seed + zlib.crc32(prompt.encode()), size) for seed in seeds]


def moments_of(pixels):
    mean = torch.nn.functional.avg_pool2d(pixels.permute(2, 0, 1).float(), 4)
    return torch.cat([mean, -mean])


def text_of(caption):
    return {"hidden": torch.tensor(zlib.crc32(caption.encode())), "pooled": torch.full((2,), len(caption)).bfloat16()}


def picture(seed, size=(32, 32)):
    corners = np.random.default_rng(seed).integers(256, size=(3, 3, 3), dtype=np.uint8)
    return Image.fromarray(corners).resize(size, Image.Resampling.BILINEAR)


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def photos(folder, count=5, sizes=((32, 32),), captions=False, first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(first, first + count):
        picture(number, sizes[number % len(sizes)]).save(folder / f"{number:03d}.png")
        if captions:
            (folder / f"{number:03d}.txt").write_text(f"picture {number}")
    return folder


def folder_of(root, files):
    """None stands for a picture."""
    for number, (name, content) in enumerate(files.items()):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        content = encoded(picture(number)) if content is None else content
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def contents(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.name.endswith("gz") else "w") as tar:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def img2dataset(folder, suffix=".tar", count=3):
    for shard in range(count):
        members = {}
        for number in range(4 * shard, 4 * shard + 4):
            members[f"{number:09d}.jpg"] = encoded(picture(number, (48, 32)), "JPEG")
            members[f"{number:09d}.json"] = json.dumps({"caption": "unused", "blip": f"blip {number}"}).encode()
            members[f"{number:09d}.txt"] = f"alt {number}".encode()
        write_tar(folder / f"{shard:05d}{suffix}", members)
        (folder / f"{shard:05d}.parquet").write_bytes(b"PAR1")
        (folder / f"{shard:05d}_stats.json").write_text("{}")
    return folder


def interrupted_pack(arguments):
    """Runs `pack` until its third shard."""
    original = shards.write

    def write(samples, target, name):
        if name == "000002.tar":
            raise KeyboardInterrupt
        return original(samples, target, name)

    with mock.patch.object(shards, "write", write), suppress(KeyboardInterrupt):
        pack.main(arguments)


def indexed(source, ranks=None, seed=0, strict=True, **keys):
    """Captions train as they are, unless `trigger` is given."""
    usual = {"instance_data": source and str(source), "instance_prompt": "sks thing", "trigger": ""}
    data = DreamBoothDataModule(**usual | keys)
    data.check(need_captions=strict)
    data.index(resolution=32, size_multiple=4, seed=seed, ranks=ranks or OneRank(), strict=strict)
    return data


def prepared(source, base=None, ranks=None, steps=(0, 20), **keys):
    data = indexed(source, ranks, **keys)
    data.prepare(base=base or FakeBase(), ranks=ranks or OneRank(), first_step=steps[0], last_step=steps[1])
    return data


def captions_of(data):
    samples = data.instances
    return {samples.key(number): str(samples.caption(number)) for number in range(len(samples))}


def warning_with(data, words):
    """The one warning that holds `words`."""
    (found,) = [warning for warning in data.warnings() if words in warning]
    return found


def rows(*steps):
    """The slots that train, in a form that is equal whatever the deal and whether or not they were cached."""
    found = []
    for one in (one for step in steps for one in step.micro_batches):
        for row, caption in enumerate(one.captions):
            moments = moments_of(one.pixels[row]) if one.moments is None else one.moments[row]
            text = one.tokens["ids"] if one.text is None else one.text["hidden"]
            mask = torch.ones_like(moments[:1]) if one.mask is None else one.mask[row]
            columns = (one.is_prior, one.weights, one.geometry, one.latent_draw, one.noise, one.offset_draw)
            tensors = (moments, mask, one.time_draw[row], text[row], *(column[row] for column in columns))
            if one.weights[row]:
                found.append((caption, *(zlib.crc32(tensor.contiguous().numpy().tobytes()) for tensor in tensors)))
    return sorted(found)


def run_of(data, steps=8):
    return [rows(data.load_step(number)) for number in range(steps)]


def on_ranks(size, work):
    """`work(ranks)` in a thread for each rank. Values are pickled on the way, as between processes."""
    barrier, board = threading.Barrier(size, timeout=30), [None] * size

    class Ranks:
        def __init__(self, rank):
            self.rank, self.size = rank, size

        def gather(self, value):
            board[self.rank] = pickle.dumps(value)
            barrier.wait()
            values = [pickle.loads(one) for one in board]
            barrier.wait()
            return values

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(work, map(Ranks, range(size))))
