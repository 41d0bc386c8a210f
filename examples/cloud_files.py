"""Reads a point cloud from .npy, KITTI .bin or .ply."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import InputError

LABEL_PROPERTIES = ("label", "class", "classification", "scalar_label", "scalar_classification")
FEATURE_PROPERTIES = ("intensity", "scalar_intensity", "red", "green", "blue", "nx", "ny", "nz")


class Cloud(NamedTuple):
    columns: np.ndarray  # x, y, z, then any features
    labels: np.ndarray | None  # negative where unknown


def _read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        if file.read(6) != b"\x93NUMPY":
            raise InputError(f"{path} is not a NumPy .npy file")
    try:
        array: np.ndarray = np.load(path)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated, or holds Python objects: {error}") from None
    return array


def _from_fields(path: Path, records: np.ndarray) -> Cloud:
    fields = {name.lower(): records[name] for name in records.dtype.names or ()}
    if not {"x", "y", "z"} <= set(fields):
        raise InputError(f"{path} must have the fields x, y and z, and has {list(fields)}")
    columns = np.stack([fields[name] for name in ("x", "y", "z", *FEATURE_PROPERTIES) if name in fields], 1)
    return Cloud(columns, next((fields[name] for name in LABEL_PROPERTIES if name in fields), None))


def _read_columns(path: Path) -> Cloud:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix not in (".npy", ".bin", ".ply"):
        raise InputError(f"{path} has the unknown type {suffix!r}: use .npy, KITTI .bin or .ply")
    if size == 0:
        raise InputError(f"{path} is empty")
    if suffix == ".npy":
        array = _read_npy(path)
        return _from_fields(path, array) if array.dtype.names else Cloud(array, None)
    if suffix == ".bin":
        if size % 16:
            raise InputError(
                f"{path} is truncated, or not KITTI's format: {size} bytes is not a whole number of 16-byte points"
            )
        return Cloud(np.fromfile(path, "<f4").reshape(-1, 4), None)

    from plyfile import PlyData, PlyParseError

    try:
        return _from_fields(path, PlyData.read(str(path))["vertex"].data)
    except KeyError:
        raise InputError(f"{path} has no vertex element") from None
    except (PlyParseError, ValueError) as error:
        raise InputError(f"{path} is truncated or not a valid PLY file: {error}") from None


def read_cloud(path: Path, labels_path: Path | None = None) -> Cloud:
    """Labels come from `labels_path` (.npy, or SemanticKITTI .label), or else from a field of the file.

    Points that are not finite are dropped.
    """
    columns, labels = _read_columns(path)
    if columns.ndim != 2 or not 3 <= columns.shape[1] <= 64 or columns.dtype.kind not in "fiu":
        raise InputError(
            f"{path} must hold numbers of shape [points, 3 to 64], and holds {columns.dtype} {list(columns.shape)}"
        )
    if labels_path:
        labels = (
            np.fromfile(labels_path, "<u2")[::2]
            if labels_path.suffix.lower() == ".label"
            else _read_npy(labels_path).ravel()
        )
    if labels is not None and (
        len(labels) != len(columns) or labels.dtype.kind not in "fiub" or (labels % 1 != 0).any()
    ):
        raise InputError(
            f"{labels_path or path} must have a whole number for each of {len(columns)} points, "
            f"and has {len(labels)} of {labels.dtype}"
        )
    finite = np.isfinite(columns).all(1)
    if finite.sum() < 16:
        raise InputError(f"{path} has only {finite.sum()} finite points")
    return Cloud(columns[finite].astype(np.float64), None if labels is None else labels[finite].astype(np.int64))
