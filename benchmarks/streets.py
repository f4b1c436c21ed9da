"""Generated street scenes: masks in which most classes show in every image, each in its place.

A model of such scenes fails by losing classes, where a model of object photos fails by adding them.
"""

from __future__ import annotations

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SIZE = HEIGHT, WIDTH = 256, 352
# For each class: its mean colour, how far an object's strays from it, and the cell of its grain.
LOOKS = {
    "sky": ((205, 215, 230), 14, 120),
    "grass": ((95, 115, 70), 14, 3),
    "pavement": ((125, 120, 120), 12, 5),
    "road": ((105, 105, 110), 12, 2),
    "building": ((135, 120, 110), 35, 14),
    "wall": ((125, 115, 105), 25, 6),
    "tree": ((75, 90, 65), 16, 4),
    "fence": ((90, 85, 80), 22, 3),
    "car": ((95, 95, 110), 45, 12),
    "lorry": ((150, 150, 150), 45, 25),
    "person": ((80, 70, 75), 30, 7),
    "rider": ((85, 75, 80), 30, 5),
    "pole": ((90, 90, 90), 30, 30),
    "sign": ((150, 120, 110), 50, 5),
}
NAMES = list(LOOKS)
# Things that stand on the ground: how many at most, and their width and height in eye levels.
THINGS = {
    "wall": (1, 3.0, 0.9),
    "fence": (2, 2.5, 0.7),
    "car": (4, 1.3, 0.9),
    "lorry": (1, 1.5, 1.7),
    "person": (4, 0.3, 1.1),
    "rider": (1, 0.35, 1.15),
    "pole": (8, 0.07, 2.8),
}


def noise(random: np.random.Generator, cells: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
    """Smooth normal noise with that many cells along each side."""
    coarse = Image.fromarray(random.normal(size=cells).astype(np.float32))
    return np.asarray(coarse.resize(size[::-1], Image.Resampling.BICUBIC))


class _Canvas:
    """Objects drawn from back to front, each under a number of its own."""

    def __init__(self, random: np.random.Generator) -> None:
        self.random, self.names = random, ["sky"]
        self.objects = Image.new("L", SIZE[::-1])

    def polygon(self, name: str, points: object) -> None:
        ImageDraw.Draw(self.objects).polygon(np.ravel(points).tolist(), len(self.names))
        self.names.append(name)

    def box(self, name: str, left: float, top: float, right: float, bottom: float) -> None:
        self.polygon(name, [(left, top), (right, top), (right, bottom), (left, bottom)])

    def blob(self, name: str, centre: tuple[float, float], radii: tuple[float, float]) -> None:
        angles = np.linspace(0, 2 * np.pi, 22, endpoint=False)
        outline = np.stack([np.cos(angles), np.sin(angles)], 1)
        self.polygon(name, centre + outline * radii * self.random.uniform(0.8, 1.15, (22, 1)))


def _layout(random: np.random.Generator) -> _Canvas:
    canvas = _Canvas(random)
    centre, horizon = random.uniform(0.25, 0.75) * WIDTH, random.uniform(0.42, 0.62) * HEIGHT
    depth, kerbs = HEIGHT - horizon, random.uniform(0.7, 2.6, 2) * [-1, 1]
    canvas.box(random.choice(["grass", "pavement"]), 0, horizon, WIDTH, HEIGHT)
    for name, edges in (("pavement", kerbs * random.uniform(1.4, 2.6, 2)), ("road", kerbs)):
        near = [(centre + edge * depth, HEIGHT) for edge in edges]
        canvas.polygon(name, [(centre + 8, horizon), (centre - 8, horizon), *near])

    greenery = random.uniform(0, 0.6)
    for near in np.sort(random.uniform(0.02, 0.4, random.integers(6, 14))) * depth:
        side, foot = random.choice([-1, 1]), horizon + near
        x, height = centre + side * near * random.uniform(3, 5), near * random.uniform(3, 9) + 15
        if random.random() < greenery:
            canvas.blob("tree", (x, foot - height / 2), (0.4 * height, 0.55 * height))
        else:
            canvas.box("building", x, foot - height, x + side * (5 * near + 30), foot)

    things = [name for name, (most, *_) in THINGS.items() for _ in range(random.integers(most + 1))]
    nears = np.sort(np.exp(random.uniform(-2.6, -0.7, len(things)))) * depth
    for name, near in zip(random.permutation(things), nears, strict=True):
        on_road = name in ("car", "lorry", "rider")
        across = random.choice(kerbs) * random.uniform(*(0.1, 1) if on_road else (1, 2))
        x, foot = centre + across * near, horizon + near
        width, height = np.multiply(THINGS[name][1:], near) * random.uniform(0.8, 1.2, 2)
        if name in ("car", "person", "rider"):
            canvas.blob(name, (x, foot - height / 2), (0.6 * width, 0.55 * height))
        else:
            canvas.box(name, x - width / 2, foot - height, x + width / 2, foot)
        if name == "pole" and random.random() < 0.4:
            canvas.blob("sign", (x, foot - height), (0.25 * near, 0.3 * near))
    return canvas


def street(seed: int) -> tuple[np.ndarray, np.ndarray]:
    """An image, and its mask of indices into `NAMES`."""
    random = np.random.default_rng([len(NAMES), seed])
    canvas = _layout(random)
    objects = np.array(canvas.objects)
    mask = np.array([NAMES.index(name) for name in canvas.names], np.uint8)[objects]
    colours = [
        LOOKS[name][0] + LOOKS[name][1] * (random.normal() + 0.35 * random.normal(size=3))
        for name in canvas.names
    ]
    image = np.array(colours)[objects]
    for label in np.unique(mask):
        name = NAMES[label]
        cell = LOOKS[name][2] * random.uniform(0.7, 1.4)
        grain = noise(random, (round(HEIGHT / cell), round(WIDTH / cell)), SIZE)
        # Windows and panels have edges; tarmac and sky have next to no grain.
        grain = np.round(grain) if name in ("building", "car", "lorry", "sign") else grain
        image[mask == label] += (4 if label < 4 else 16) * grain[mask == label, None]
    light = random.uniform(0.7, 1.1) + 0.1 * noise(random, (7, 9), SIZE)[..., None]
    photo = Image.fromarray((image * light).clip(0, 255).astype(np.uint8))
    return np.array(photo.filter(ImageFilter.GaussianBlur(0.7))), mask
