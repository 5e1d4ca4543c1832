"""The drawn world: coloured shapes in a few settings, and one subject that the demo's base has never seen."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

SIZE = 32
OVERSAMPLE = 4
Colour = tuple[int, int, int]
Size = tuple[int, int]
SQUARE = (SIZE, SIZE)

COLOURS: dict[str, Colour] = {
    "red": (220, 35, 35),
    "orange": (250, 140, 20),
    "yellow": (250, 230, 40),
    "green": (20, 130, 50),
    "blue": (35, 70, 225),
    "purple": (125, 45, 175),
    "white": (250, 250, 250),
    "black": (20, 20, 20),
}
SHAPES = ("ball", "box", "cone")
# The sky's colour and the ground's.
SETTINGS: dict[str, tuple[Colour, Colour]] = {
    "on grass": ((150, 205, 250), (105, 190, 85)),
    "on sand": ((190, 230, 245), (225, 195, 130)),
    "in snow": ((165, 175, 195), (225, 232, 242)),
    "at night": ((18, 24, 70), (55, 60, 90)),
    "at sunset": ((250, 165, 110), (110, 60, 50)),
    "at sea": ((215, 225, 230), (25, 130, 165)),
}
SUBJECT_RIM, SUBJECT_CORE = (245, 50, 170), (60, 240, 230)
SUBJECT_SETTINGS = ("on grass", "on sand")
WORDS = ["a", "photo", "of", "with", "dot", *COLOURS, *SHAPES, *dict.fromkeys(" ".join(SETTINGS).split())]


def draw(
    rng: np.random.Generator,
    shape: str,
    colour: Colour,
    setting: tuple[Colour, Colour],
    core: Colour | None = None,
    size: Size = SQUARE,
) -> Image.Image:
    """A shape of random size and place. It always covers the picture's centre."""
    width = size[0] * OVERSAMPLE
    height = size[1] * OVERSAMPLE
    image = Image.new("RGB", (width, height), setting[0])
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, height * rng.uniform(0.52, 0.66), width, height), fill=setting[1])
    x, y = (width, height) * rng.uniform(0.42, 0.58, 2)
    radius = min(width, height) * rng.uniform(0.26, 0.33)
    if shape == "ball":
        pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    elif shape == "box":
        half = radius
        pen.rectangle((x - half, y - half, x + half, y + half), fill=colour)
    else:
        pen.polygon([(x, y - 1.1 * radius), (x - 1.1 * radius, y + radius), (x + 1.1 * radius, y + radius)], colour)
    if core is not None:
        pen.ellipse((x - radius / 2, y - radius / 2, x + radius / 2, y + radius / 2), fill=core)
    return image.resize(size, Image.Resampling.BOX)


def draw_scene(rng: np.random.Generator, shape: str | None = None) -> tuple[Image.Image, str]:
    """A picture of the known world and its caption.

    Captions leave things out, so that "a ball" has any colour. Some hold a nonsense word, so that a rare token
    such as "sks" starts out meaning nothing, as it does in a real model.
    """
    shape = shape or str(rng.choice(SHAPES))
    colour, setting = str(rng.choice(list(COLOURS))), str(rng.choice(list(SETTINGS)))
    nonsense = "".join(rng.choice(list("abcdefghijklmnopqrstuvwxyz"), rng.integers(2, 5)))
    adjective = str(rng.choice([colour, "", nonsense], p=[0.5, 0.3, 0.2]))
    dot = (
        str(rng.choice([name for name in COLOURS if name != colour])) if shape != "cone" and rng.random() < 0.3 else ""
    )
    words = ["a photo of" * (rng.random() < 0.2), "a", adjective, shape, dot and f"with {dot} dot"]
    words.append(setting * (rng.random() < 0.75))
    return draw(rng, shape, COLOURS[colour], SETTINGS[setting], COLOURS.get(dot)), " ".join(filter(None, words))


def draw_subject(rng: np.random.Generator, setting: str, size: Size = SQUARE) -> tuple[Image.Image, str]:
    return draw(rng, "ball", SUBJECT_RIM, SETTINGS[setting], SUBJECT_CORE, size), f"a sks ball {setting}"


def subject_pictures(count: int, seed: int, size: Size = SQUARE) -> list[tuple[Image.Image, str]]:
    rng = np.random.default_rng(seed)
    return [draw_subject(rng, SUBJECT_SETTINGS[n % len(SUBJECT_SETTINGS)], size) for n in range(count)]


def class_pictures(count: int, seed: int, size: Size = SQUARE) -> list[tuple[Image.Image, str]]:
    """Balls of the known world, which is the subject's class."""
    rng = np.random.default_rng(seed)
    colours = rng.choice(list(COLOURS), count)
    settings = rng.choice(list(SETTINGS), count)
    pairs = zip(colours, settings, strict=True)
    return [(draw(rng, "ball", COLOURS[colour], SETTINGS[setting], size=size), "a ball") for colour, setting in pairs]


def write_folder(folder: Path, pictures: list[tuple[Image.Image, str]]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number, (image, caption) in enumerate(pictures):
        image.save(folder / f"{number:05d}.png")
        (folder / f"{number:05d}.txt").write_text(caption + "\n")
    return folder


def _share_near(pixels: np.ndarray, colour: Colour) -> float:
    return float((np.linalg.norm(pixels - np.array(colour), axis=-1) < 70).mean())


def shows_subject(image: Image.Image) -> bool:
    """Both of the subject's colours are there, each over about a third of its true area or more."""
    pixels = np.asarray(image, dtype=float)
    return _share_near(pixels, SUBJECT_RIM) > 0.07 and _share_near(pixels, SUBJECT_CORE) > 0.02


def setting_of(image: Image.Image) -> str:
    pixels = np.asarray(image, dtype=float)
    seen = np.array([np.median(pixels[:2], axis=(0, 1)), np.median(pixels[-2:], axis=(0, 1))])
    return min(SETTINGS, key=lambda name: float(np.linalg.norm(seen - np.array(SETTINGS[name]))))


def colour_of(image: Image.Image) -> str:
    """The known colour nearest to the picture's centre, or "subject"."""
    middle = slice(SIZE // 2 - 3, SIZE // 2 + 3)
    seen = np.median(np.asarray(image, dtype=float)[middle, middle], axis=(0, 1))
    named = [*COLOURS.items(), ("subject", SUBJECT_RIM), ("subject", SUBJECT_CORE)]
    return min(named, key=lambda pair: float(np.linalg.norm(seen - np.array(pair[1]))))[0]
