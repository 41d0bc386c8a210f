"""A sparse U-Net with a branch for the points, which labels each point of a 3-D cloud.

By default it finds grey and white matter in the MNI152 brain template (McConnell Brain Imaging Centre, from nilearn),
with noise added to the scan. Given a labelled cloud, it learns those labels. Given an unlabelled one, it scatters
stray points through it and learns to tell them from the real ones.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import common
import numpy as np
import paddle
from cloud_files import Cloud, read_cloud
from common import InputError
from paddle import Tensor, nn
from scipy.spatial import cKDTree
from sklearn.ensemble import HistGradientBoostingClassifier

from paddle_ext import sparse

CROP_POINTS = 20_000


def block(conv: nn.Layer) -> nn.Layer:
    return nn.Sequential(conv, sparse.nn.BatchNorm(conv.weight.shape[-1]), sparse.nn.ReLU())


class Level(nn.Layer):
    """Goes down to half the resolution and comes back to the same sites."""

    def __init__(self, width: int, inner_width: int, *deeper: int) -> None:
        super().__init__()
        self.down = nn.Sequential(
            block(sparse.nn.Conv3D(width, inner_width, 2, 2)), block(sparse.nn.SubmConv3D(inner_width, inner_width, 3))
        )
        self.deeper = Level(inner_width, *deeper) if deeper else nn.Identity()
        self.up = sparse.nn.Conv3DTranspose(inner_width, width, 2, 2)
        self.merge = block(sparse.nn.SubmConv3D(2 * width, width, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.come_back(x, self.down(x))

    def come_back(self, x: Tensor, coarse: Tensor) -> Tensor:
        return self.merge(sparse.concat([x, self.up(self.deeper(coarse), like=x)]))


class UNet(nn.Layer):
    """All points in a voxel get one class."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.stem, self.body = block(sparse.nn.SubmConv3D(channels, 16, 3)), Level(16, 32, 48, 64)
        self.head = nn.Linear(16, classes)

    def forward(self, points: np.ndarray, features: np.ndarray) -> Tensor:
        """`points` are in voxels, and not negative."""
        extent = (points.max(0) // 8 * 8 + 8).tolist()
        x, rows = sparse.voxelize(paddle.to_tensor(points), 1, [0, 0, 0, *extent], paddle.to_tensor(features))
        return self.head(self.per_point(self.stem(x), rows, points, features))

    def per_point(self, x: Tensor, rows: Tensor, points: np.ndarray, features: np.ndarray) -> Tensor:
        return sparse.devoxelize(self.body(x), rows)


class PointVoxelNet(UNet):
    """As in SPVCNN, each point also has features of its own, which go into the voxels and meet their result."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__(channels, classes)
        self.own, self.lift, self.merge = nn.Linear(channels, 16), nn.Linear(16, 32), nn.Linear(16, 16)

    def per_point(self, x: Tensor, rows: Tensor, points: np.ndarray, features: np.ndarray) -> Tensor:
        positions = np.insert(points[:, ::-1], 0, 0, axis=1)  # The sample, then z, y, x.
        own = nn.functional.relu(self.own(paddle.to_tensor(features))) + sparse.devoxelize(x, rows)
        coarse = self.body.down(x)
        coarse_rows = sparse.find_rows(coarse, (positions // 2).astype("int64"))
        x = self.body.come_back(x, coarse + sparse.pool_points(self.lift(own), coarse_rows, coarse))
        return nn.functional.relu(self.merge(own)) + sparse.interpolate(x, paddle.to_tensor(positions))


def brain(rng: np.random.Generator) -> Cloud:
    from nilearn import datasets

    loaders = (datasets.load_mni152_template, datasets.load_mni152_gm_template, datasets.load_mni152_wm_template)
    scan, grey, white = (load(resolution=2).get_fdata() for load in loaders)
    inside = scan > 0.2
    noisy = scan[inside] + 0.12 * rng.standard_normal(inside.sum())
    return Cloud(np.column_stack([np.argwhere(inside), noisy]), np.argmax([1 - grey - white, grey, white], 0)[inside])


def with_stray_points(columns: np.ndarray, spacing: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    strays = columns[rng.choice(len(columns), len(columns) // 5)]
    strays[:, :3] += 8 * spacing * rng.standard_normal((len(strays), 3))
    return np.vstack([columns, strays]), np.repeat([0, 1], [len(columns), len(strays)])


def mean_iou(predicted: np.ndarray, truth: np.ndarray) -> float:
    return float(
        np.mean(
            [
                ((predicted == c) & (truth == c)).sum() / ((predicted == c) | (truth == c)).sum()
                for c in np.unique(truth)
            ]
        )
    )


def draw(points: np.ndarray, panels: dict[str, np.ndarray], shown: np.ndarray, path: Path) -> None:
    figure = common.new_figure(figsize=(11, 5.5))
    for axes, (title, labels) in zip(figure.subplots(1, len(panels)), panels.items()):
        colours = np.ma.masked_less(labels[shown], 0) % 10
        axes.scatter(
            *points[shown, :2].T,
            c=colours,
            s=min(12, 6e4 / shown.sum()),
            marker="s",
            linewidths=0,
            cmap="tab10",
            vmin=0,
            vmax=10,
        )
        axes.set(title=title, aspect="equal", xticks=[], yticks=[])
    common.save_figure(figure, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", nargs="?", type=Path, help=".npy, .bin or .ply")
    parser.add_argument("--columns", type=int, help="the float32 numbers of each point in a .bin")
    parser.add_argument("--label-field", help="the field of a .ply or .npy that holds the labels, or none")
    parser.add_argument(
        "--labels", type=Path, help="one per point, as .npy or SemanticKITTI .label; negative if unknown"
    )
    parser.add_argument("--voxel-size", type=float, help="by default, from the spacing of the points")
    parser.add_argument("--voxels-only", action="store_true", help="leave out the branch for the points")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument(
        "--output", type=Path, default=Path("output"), help="the folder for the picture and the predictions"
    )
    options, rng = parser.parse_args(), np.random.default_rng(0)
    columns, labels, kept = (
        read_cloud(options.cloud, options.labels, options.columns, options.label_field) if options.cloud else brain(rng)
    )
    distinct, count = np.unique(columns[:, :3], axis=0), len(columns)
    spacing = options.voxel_size or float(np.median(cKDTree(distinct).query(distinct, [5])[0]))
    if not 0 < np.ptp(distinct, axis=0).max() / spacing < 2**19:
        raise InputError(f"a voxel size of {spacing:g} does not suit points that span {np.ptp(distinct, axis=0)}")
    if labels is None:
        print("The cloud has no labels, so the task is to find stray points that are added to it")
        columns, labels = with_stray_points(columns, spacing, rng)
    points = (columns[:, :3] - columns[:, :3].min(0)) / spacing + 0.5
    features = np.column_stack(
        [(columns[:, 2:] - columns[:, 2:].mean(0)) / (columns[:, 2:].std(0) + 1e-9), np.ones(len(points))]
    )
    features, classes = features.astype("float32"), np.unique(labels[labels >= 0])
    truth = np.where(labels >= 0, np.searchsorted(classes, labels), -1)

    # Whole slabs are held out, since a point's neighbours would give its label away.
    slab = np.argsort(np.argsort(points[:, np.ptp(points, axis=0).argmax()], kind="stable")) * 8 // len(points)
    held_out, known = (truth >= 0) & (slab % 4 == 2), (truth >= 0) & (slab % 4 != 2)
    if not held_out.any() or len(np.unique(truth[known])) < 2:
        raise InputError(
            f"training needs labels of two classes, spread over the cloud; it has the classes {classes.tolist()}"
        )
    print(f"{len(points):,} points, {len(classes)} classes, voxels of {spacing:.3g}")
    model, tree = (UNet if options.voxels_only else PointVoxelNet)(features.shape[1], len(classes)), cKDTree(points)

    def loss() -> Tensor:
        crop = tree.query(points[rng.choice(np.flatnonzero(known))], min(CROP_POINTS, len(points)), p=np.inf)[1]
        logits = model(points[crop] + rng.integers(0, 8, 3), features[crop])
        return nn.functional.cross_entropy(
            logits, paddle.to_tensor(np.where(known[crop], truth[crop], -1)), ignore_index=-1
        )

    common.train("U-Net", common.adam(model, 5e-3, options.steps), options.steps, loss)
    model.eval()
    with paddle.no_grad():
        predicted = model(points, features).numpy().argmax(1)
    alone = (
        HistGradientBoostingClassifier(max_iter=30, early_stopping=False)
        .fit(features[known], truth[known])
        .predict(features)
    )
    guesses = {
        "commonest class": np.full(len(points), np.bincount(truth[known]).argmax()),
        "each point alone": alone,
        "U-Net": predicted,
    }
    print(f"\n{'held out':18}{'accuracy':>9}{'mean IoU':>10}")
    for name, guess in guesses.items():
        print(f"{name:18}{(guess == truth)[held_out].mean():9.1%}{mean_iou(guess[held_out], truth[held_out]):10.1%}")
    shown = np.full(len(points), True) if options.cloud else points[:, 2] == np.median(points[:, 2])
    draw(
        points,
        {"truth": truth, "each point alone": alone, "U-Net": predicted},
        shown,
        options.output / "segment_cloud.png",
    )
    saved = np.full(count if kept is None else len(kept), -1)  # A line for each of the file's points.
    saved[slice(None) if kept is None else kept] = classes[predicted[:count]]
    np.save(options.output / "segment_cloud.npy", saved)


if __name__ == "__main__":
    common.run(main)
