"""Subjects of the drawn world that the demo's base has never seen, and the judge of their pictures."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

import drawn_world as world

PHOTOS = 5
COLOUR_WIDTH = 50
"""A pixel that is this far from a colour, in levels of red, green and blue, counts as 1 / e of it."""
HELD_OUT_SCENES = tuple(name for name in world.SETTINGS if name not in world.SUBJECT_SETTINGS)


@dataclass(frozen=True)
class Subject:
    shape: str
    rim: world.Colour
    core: world.Colour

    def pictures(self, count: int, seed: int) -> list[Image.Image]:
        rng = np.random.default_rng(seed)
        scenes = [world.SETTINGS[world.SUBJECT_SETTINGS[number % 2]] for number in range(count)]
        return [world.draw(rng, self.shape, self.rim, scene, self.core) for scene in scenes]

    def write_photos(self, folder: Path) -> Path:
        """They have no captions, as most people's have none."""
        folder.mkdir(parents=True, exist_ok=True)
        for number, image in enumerate(self.pictures(PHOTOS, seed=2)):
            image.save(folder / f"{number}.png")
        return folder

    def _areas(self, image: Image.Image) -> np.ndarray:
        pixels = np.asarray(image, dtype=float)[:, :, None]
        distances = np.linalg.norm(pixels - np.array([self.rim, self.core]), axis=-1)
        areas: np.ndarray = np.exp(-np.square(distances / COLOUR_WIDTH)).mean(axis=(0, 1))
        return areas

    @cached_property
    def _true_areas(self) -> np.ndarray:
        areas: np.ndarray = np.mean([self._areas(image) for image in self.pictures(64, seed=99)], axis=0)
        return areas

    def likeness(self, image: Image.Image) -> float:
        """It is 1 where both of the subject's colours cover their true areas, and 0 where neither is there."""
        areas = self._areas(image)
        return float((np.minimum(areas, self._true_areas) / np.maximum(areas, self._true_areas)).mean())

    def score(self, image: Image.Image, scene: str) -> float:
        """The likeness counts only in the scene that was asked for."""
        return self.likeness(image) * (world.setting_of(image) == scene)


SUBJECTS = {
    "pink-ball": Subject("ball", world.SUBJECT_RIM, world.SUBJECT_CORE),
    "lime-box": Subject("box", (160, 255, 0), (245, 50, 170)),
    "teal-cone": Subject("cone", (0, 215, 160), (200, 0, 100)),
    "lilac-box": Subject("box", (190, 130, 255), (140, 80, 0)),
}
PILOT = Subject("ball", (0, 215, 160), (190, 130, 255))
"""The learning rate is chosen on this one, which is in no result."""
