"""Reads a point cloud from .npy, a .bin of float32 columns, or .ply."""

from __future__ import annotations

import io
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import InputError

LABEL_PROPERTIES = ("label", "class", "classification", "scalar_label", "scalar_classification")
POSITION = ("x", "y", "z")
FEATURE_PROPERTIES = ("intensity", "scalar_intensity", "red", "green", "blue", "nx", "ny", "nz")


class Cloud(NamedTuple):
    columns: np.ndarray  # x, y, z, then any features
    labels: np.ndarray | None  # negative where unknown
    kept: np.ndarray | None = None  # which of the file's points these are, if not all


def _read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        if file.read(6) != b"\x93NUMPY":
            raise InputError(f"{path} is not a NumPy .npy file")
    try:
        array: np.ndarray = np.load(path)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is truncated, or holds Python objects: {error}") from None
    return array


def _from_fields(path: Path, records: np.ndarray, label_field: str | None) -> Cloud:
    fields = {name.lower(): records[name] for name in records.dtype.names or ()}
    if not set(POSITION) <= set(fields):
        raise InputError(f"{path} must have the fields x, y and z, and has {list(fields)}")
    if label_field is None:
        found = [name for name in fields if name in LABEL_PROPERTIES]
        others = [name for name in fields if name not in (*POSITION, *FEATURE_PROPERTIES, "alpha")]
        if len(found) != 1 and others:
            raise InputError(
                f"{path} may have its labels in any of {found or others}: pass --label-field NAME (or none)"
            )
        label_field = found[0] if found else "none"
    label_field = label_field.lower()
    if label_field not in (*fields, "none"):
        raise InputError(f"--label-field {label_field} is not among the fields of {path}, {list(fields)}")
    used = [name for name in (*POSITION, *FEATURE_PROPERTIES) if name in fields and name != label_field]
    return Cloud(np.stack([fields[name] for name in used], 1), fields.get(label_field))


def _read_bin(path: Path, columns: int | None) -> np.ndarray:
    """The file does not say how many columns it has. nuScenes' name does, as can a size that one count alone fits."""
    size = path.stat().st_size
    fitting = (
        [5] if path.name.lower().endswith(".pcd.bin") else [count for count in range(3, 8) if size % (4 * count) == 0]
    )
    if columns is None and fitting not in ([4], [5], [6]):
        raise InputError(
            f"{path} is truncated, or does not say how many columns it has: pass --columns "
            "(4 for KITTI, 5 for nuScenes, 6 for ScanNet and Waymo)"
        )
    columns = fitting[0] if columns is None else columns
    if columns < 3 or size % (4 * columns):
        raise InputError(f"{path} is truncated, or its {size} bytes are not points of --columns {columns} (at least 3)")
    return np.fromfile(path, "<f4").reshape(-1, columns)


def _read_ply(path: Path) -> np.ndarray:
    from plyfile import PlyData, PlyParseError

    # plyfile takes only ASCII in the header, and comments are free text.
    header, end, body = path.read_bytes().partition(b"\nend_header")
    header = re.sub(rb"(?m)^(comment|obj_info).*?(?=\r?$)", b"comment", header)
    try:
        vertices: np.ndarray = PlyData.read(io.BytesIO(header + end + body))["vertex"].data
    except KeyError:
        raise InputError(f"{path} has no vertex element") from None
    except (PlyParseError, ValueError) as error:
        raise InputError(f"{path} is truncated or not a valid PLY file: {error}") from None
    return vertices


def _read_columns(path: Path, columns: int | None, label_field: str | None) -> Cloud:
    suffix, size = path.suffix.lower(), path.stat().st_size
    if suffix not in (".npy", ".bin", ".ply"):
        raise InputError(f"{path} has the unknown type {suffix!r}: use .npy, .bin or .ply")
    if size == 0:
        raise InputError(f"{path} is empty")
    array = _read_bin(path, columns) if suffix == ".bin" else _read_npy(path) if suffix == ".npy" else _read_ply(path)
    if array.dtype.names:
        return _from_fields(path, array, label_field)
    if label_field not in (None, "none"):
        raise InputError(f"{path} has no named fields for --label-field {label_field}: pass --labels")
    return Cloud(array, None)


def read_cloud(
    path: Path, labels_path: Path | None = None, bin_columns: int | None = None, label_field: str | None = None
) -> Cloud:
    """Labels come from `labels_path` (.npy, or SemanticKITTI .label), or else from a field of the file.

    Points that are not finite are left out.
    """
    columns, labels, _ = _read_columns(path, bin_columns, label_field or ("none" if labels_path else None))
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
    return Cloud(
        columns[finite].astype(np.float64), None if labels is None else labels[finite].astype(np.int64), finite
    )
