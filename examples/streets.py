"""Simulated street scans with labelled cars: a spinning LiDAR's rays are cast at boxes on a tilted ground."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

REACH = 48.0  # Metres.


class Street(NamedTuple):
    points: np.ndarray  # x, y, and the height above the ground beneath the sensor
    cars: np.ndarray  # x, y, heading, length, width; only those that the sensor sees


class _Box(NamedTuple):
    x: float
    y: float
    heading: float
    length: float
    width: float
    bottom: float
    top: float
    gaps: float = 0.05  # The share of rays that pass through it.
    depth: float = 0.0  # How far a ray may enter it, as in a bush.


def along_and_across(xy: np.ndarray, heading: float) -> np.ndarray:
    cos, sin = np.cos(heading), np.sin(heading)
    return xy @ np.array([[cos, -sin], [sin, cos]], xy.dtype)


def _distances(box: _Box, height: float, rays: np.ndarray) -> np.ndarray:
    """Along each ray from the sensor, and inf where it misses."""
    start = np.append(along_and_across(np.array([-box.x, -box.y]), box.heading), height)
    steps = np.column_stack([along_and_across(rays[:, :2], box.heading), rays[:, 2]]) + 1e-9
    sides = np.array([[-box.length / 2, -box.width / 2, box.bottom], [box.length / 2, box.width / 2, box.top]])
    first, second = (sides[:, None] - start) / steps
    enters, leaves = np.minimum(first, second).max(1), np.maximum(first, second).min(1)
    return np.where((enters > 0) & (enters < leaves), enters, np.inf)


def _car(x: float, y: float, heading: float, rng: np.random.Generator) -> list[_Box]:
    length, width, height = rng.uniform([3.4, 1.55, 1.35], [4.8, 1.9, 1.75])
    waist, back = height * rng.uniform(0.55, 0.68), rng.uniform(-0.5, 0.5)
    cabin = x + back * np.cos(heading), y + back * np.sin(heading), heading, length * rng.uniform(0.4, 0.6)
    return [
        _Box(x, y, heading, length, width, 0.2, waist, rng.uniform(0, 0.4), 0.15),
        _Box(*cabin, width - 0.3, waist, height, rng.uniform(0.2, 0.8), 0.3),
    ]


def _clutter(x: float, y: float, heading: float, rng: np.random.Generator) -> list[_Box]:
    wall = [_Box(x, y, heading, rng.uniform(2, 18), rng.uniform(0.2, 3), 0, rng.uniform(2.2, 6))]
    fence = [
        _Box(x, y, heading, rng.uniform(2, 14), rng.uniform(0.1, 0.4), 0, rng.uniform(0.4, 2), rng.uniform(0, 0.6))
    ]
    bush = [_Box(x, y, heading, rng.uniform(0.8, 6), rng.uniform(0.8, 2.5), 0, rng.uniform(0.5, 3), 0.2, 0.9)]
    post = [_Box(x, y, heading, rng.uniform(0.2, 1), rng.uniform(0.2, 0.8), 0, rng.uniform(0.8, 2))]
    tree = [_Box(x, y, heading, 0.3, 0.3, 0, 3), _Box(x, y, heading, 3, 3, rng.uniform(1.5, 3), 6, 0.4, 1.5)]
    return [wall, fence, bush, post, tree][rng.integers(5)]


def scan(rng: np.random.Generator) -> Street:
    """A quarter turn of a 64-beam sensor."""
    facing, height = rng.uniform(0, 2 * np.pi), rng.uniform(1.6, 2.1)
    azimuth, elevation = np.meshgrid(facing + np.linspace(-0.8, 0.8, 400), np.radians(np.linspace(-20, 3, 64)))
    rays = np.stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)], -1).reshape(-1, 3)
    with np.errstate(divide="ignore"):
        distances = np.where(rays[:, 2] < 0, -height / rays[:, 2], np.inf)
    owners = np.full(len(rays), -1)
    cars: list[tuple[float, ...]] = []
    taken = np.zeros((1, 3))  # Each object's x, y and radius.
    for _ in range(45):
        bearing, distance, is_car = facing + rng.uniform(-0.85, 0.85), rng.uniform(3, REACH), rng.random() < 0.35
        place = distance * np.cos(bearing), distance * np.sin(bearing), rng.uniform(0, np.pi)
        boxes = _car(*place, rng) if is_car else _clutter(*place, rng)
        radius = boxes[0].length / 2
        if (np.hypot(*(taken[:, :2] - place[:2]).T) < taken[:, 2] + radius).any():
            continue
        taken = np.vstack([taken, [*place[:2], radius]])
        towards = np.flatnonzero(np.abs(azimuth - bearing) < 1.6 * (radius + 2.2) / distance)
        for box in boxes:
            hits = _distances(box, height, rays[towards]) + box.depth * rng.random(len(towards))
            nearer = (hits < distances[towards]) & (rng.random(len(towards)) > box.gaps)
            distances[towards[nearer]], owners[towards[nearer]] = hits[nearer], len(cars) if is_car else -1
        if is_car:
            cars.append(boxes[0][:5])
    seen = distances < REACH
    points = rays[seen] * distances[seen, None] + [0, 0, height] + rng.normal(0, 0.02, (seen.sum(), 3))
    points[:, 2] += points[:, :2] @ rng.normal(0, 0.012, 2) + rng.normal(0, 0.08)
    returns = np.bincount(owners[seen] + 1, minlength=len(cars) + 1)[1:]
    return Street(points.astype("float32"), np.reshape(cars, (-1, 5))[returns >= 15])
