"""A small pillar detector, from a LiDAR scan to a bird's-eye picture of its cars.

It trains on simulated streets, so on a real scan it shows the parts at work and is no detector to rely on. The scan is
in metres, with z up and the sensor at the origin.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import common
import numpy as np
import paddle
import streets
from cloud_files import read_cloud
from common import InputError
from paddle import Tensor, nn

from paddle_ext import sparse

PILLAR, SIDE, STRIDE = 0.2, 512, 2  # A pillar's width in metres; the pillars along each side, and along an output cell.
EDGE = PILLAR * SIDE / 2
POINTS_PER_PILLAR = 16


def block(conv: nn.Layer) -> list[nn.Layer]:
    return [conv, sparse.nn.BatchNorm(conv.weight.shape[-1]), sparse.nn.ReLU()]


def stage(inputs: int, width: int) -> nn.Layer:
    convs = [sparse.nn.Conv2D(inputs, width, 2, 2), *(sparse.nn.SubmConv2D(width, width, 3) for _ in range(2))]
    return sparse.nn.Sequential(*(layer for conv in convs for layer in block(conv)))


def pillars_of(points: Tensor) -> Tensor:
    """An NHWC tensor. Its channels are a pillar's mean point, its range of heights and its number of points."""
    bounds = [-EDGE, -EDGE, -1, EDGE, EDGE, 3]
    voxels, cells, counts = sparse.hard_voxelize(points, [PILLAR, PILLAR, 4], bounds, POINTS_PER_PILLAR, 40_000)
    counts = counts.astype("float32").unsqueeze(1)
    heights = paddle.where(
        paddle.arange(POINTS_PER_PILLAR, dtype="float32") < counts, voxels[:, :, 2], voxels[:, :1, 2]
    )
    lowest, highest, mean = heights.min(1, keepdim=True), heights.max(1, keepdim=True), voxels.sum(1) / counts
    features = paddle.concat([(mean[:, :2] + EDGE) / PILLAR % 1 - 0.5, mean[:, 2:], lowest, highest, counts.log()], 1)
    # A pillar's z is 0, which serves as the sample's number.
    x = sparse.sparse_coo_tensor(cells.T, features, [1, SIDE, SIDE, 6])
    return sparse.prune(x, highest[:, 0] > 0.15)  # Most of the bare ground goes.


class Detector(nn.Layer):
    """Each occupied cell says whether it is on a car, and where that car's centre and axis lie."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = sparse.nn.Sequential(nn.Linear(6, 24), nn.ReLU())
        self.fine, self.middle, self.coarse = stage(24, 32), stage(32, 48), stage(48, 64)
        self.to_middle, self.to_fine = sparse.nn.Conv2DTranspose(64, 48, 2, 2), sparse.nn.Conv2DTranspose(48, 32, 2, 2)
        self.head = sparse.nn.Sequential(*block(sparse.nn.SubmConv2D(32, 32, 3)), nn.Linear(32, 5))

    def forward(self, points: np.ndarray | Tensor) -> Tensor:
        fine = self.fine(self.encoder(pillars_of(paddle.to_tensor(points))))
        middle = self.middle(fine)
        middle = sparse.add(middle, self.to_middle(self.coarse(middle), like=middle))
        return self.head(sparse.add(fine, self.to_fine(middle, like=fine)))


def centres_of(x: Tensor) -> Tensor:
    return (x.indices()[1:].flip(0).T.astype("float32") + 0.5) * (PILLAR * STRIDE) - EDGE


class Voting(nn.Layer):
    """What is served. Each cell's row holds its score, the centre that it votes for, and the axis."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, points: Tensor) -> Tensor:
        return votes_of(self.detector(points))


def votes_of(out: Tensor) -> Tensor:
    values = out.values()
    return paddle.concat([values[:, :1].sigmoid(), centres_of(out) + values[:, 1:3], values[:, 3:]], 1)


def loss_of(model: Detector, street: streets.Street) -> Tensor:
    out = model(street.points)
    cells = centres_of(out).numpy()
    target = np.zeros((len(cells), 5), "float32")
    for *centre, heading, length, width in street.cars:
        on_it = (np.abs(streets.along_and_across(cells - centre, heading)) < [length / 2 + 0.3, width / 2 + 0.3]).all(1)
        target[on_it] = [1, *centre, np.cos(2 * heading), np.sin(2 * heading)]
        target[on_it, 1:3] -= cells[on_it]
    values, wanted = out.values(), paddle.to_tensor(target)
    misses = (values[:, 1:] - wanted[:, 1:]).abs() * wanted[:, :1]
    return nn.functional.binary_cross_entropy_with_logits(values[:, 0], wanted[:, 0]) + misses.mean()


def cars_in(out: Tensor) -> np.ndarray:
    """Each car's x, y, heading and score. Cells whose votes for a centre agree make one car."""
    values = votes_of(out).numpy()
    scores, votes = values[:, 0], values[:, 1:3]
    free, cars = scores > 0.5, []
    while free.any():
        agree = free & (np.hypot(*(votes - votes[(scores * free).argmax()]).T) < 1.9)
        free &= ~agree
        if scores[agree].sum() > 3:
            cos, sin = values[agree, 3:].mean(0)
            cars.append([*votes[agree].mean(0), np.arctan2(sin, cos) / 2, scores[agree].mean()])
    return np.reshape(cars, (-1, 4))


def report(model: Detector, held_out: list[streets.Street]) -> None:
    found = hits = 0
    for street in held_out:
        cars = cars_in(model(street.points))
        found += len(cars)
        hits += (np.linalg.norm(street.cars[:, None, :2] - cars[:, :2], axis=2) < 1).any(1).sum()
    total = sum(len(street.cars) for street in held_out)
    print(
        f"{total} held-out simulated cars: recall {hits / total:.1%}, precision {hits / max(1, found):.1%}, within 1 m"
    )


def read_scan(path: Path, columns: int | None) -> np.ndarray:
    """With z as the height above the ground, which is taken to be the commonest height near the sensor."""
    points = read_cloud(path, bin_columns=columns, label_field="none").columns[:, :3]
    near = points[(np.abs(points) < 20).all(1), 2]
    if len(near) < 100:
        raise InputError(
            f"{path} has {len(near)} points within 20 of the origin: it must be in metres, round the sensor"
        )
    counts, edges = np.histogram(near, 400, (-20, 20))
    return (points - [0, 0, edges[counts.argmax()] + 0.05]).astype("float32")


def draw(points: np.ndarray, out: Tensor, cars: np.ndarray, path: Path) -> None:
    heat = sparse.to_dense(sparse.with_values(out, out.values()[:, :1].sigmoid()), channels_first=True)[0, 0].numpy()
    shown = points[(np.abs(points[:, :2]) < EDGE).all(1)]
    figure = common.new_figure(figsize=(12, 6))
    scan, scores = figure.subplots(1, 2, sharex=True, sharey=True)
    scores.imshow(heat, origin="lower", extent=(-EDGE, EDGE, -EDGE, EDGE), cmap="magma", vmin=0, vmax=1)
    scan.scatter(*shown[:, :2].T, c=shown[:, 2], s=0.4, linewidths=0, vmin=-0.5, vmax=2.5)
    outline = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1], [1, 1]]) * [2.1, 0.9]
    for *centre, heading, _ in cars:
        scan.plot(*(streets.along_and_across(outline, -heading) + centre).T, color="red", linewidth=1)
    (left, bottom), (right, top) = shown[:, :2].min(0) - 1, shown[:, :2].max(0) + 1
    scan.set(title=f"{len(cars)} cars", aspect="equal", xlim=(left, right), ylim=(bottom, top), xlabel="metres")
    scores.set(title="each cell's score", xlabel="metres")
    common.save_figure(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scan", nargs="?", type=Path, help=".npy, .bin or .ply; by default, a simulated one")
    parser.add_argument("--columns", type=int, help="the float32 numbers of each point in a .bin")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument(
        "--output", type=Path, default=Path("output"), help="the folder for the picture, cars and model"
    )
    options, rng = parser.parse_args(), np.random.default_rng(0)
    points = read_scan(options.scan, options.columns) if options.scan else streets.scan(rng).points
    print("Simulating streets", flush=True)
    known, held_out = ([streets.scan(rng) for _ in range(1 + options.steps // share)] for share in (6, 40))
    model = Detector()
    optimizer = common.adam(model, 4e-3, options.steps)
    common.train("Detector", optimizer, options.steps, lambda: loss_of(model, known[rng.integers(len(known))]))
    model.eval()
    with paddle.no_grad():
        report(model, held_out)
        out = model(points)
    cars = cars_in(out)
    draw(points, out, cars, options.output / "detect_cars.png")
    np.savetxt(options.output / "detect_cars.csv", cars, "%.2f", ",", header="x,y,heading,score", comments="")
    # The model and the scan, for cpp/detect_cars.cc.
    paddle.jit.save(Voting(model), str(options.output / "detect_cars"), [paddle.static.InputSpec([None, 3])])
    points.tofile(options.output / "detect_cars.bin")


if __name__ == "__main__":
    common.run(main)
