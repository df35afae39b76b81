"""The original's data: a folder for each object, with `000.png` and `000.npy` for each view."""

import collections
import io
import logging
import posixpath
from collections.abc import Iterable, Sequence

import numpy as np

from genk8s_trainers.data import BrokenItem, Item, Record, SourceFile
from genk8s_trainers.data.images import IMAGE_SUFFIXES, Pixels, ValueRange, decode_with_alpha, on_white
from genk8s_trainers.families.mira.agreement import agreement
from genk8s_trainers.families.mira.cameras import Array, cameras_of
from genk8s_trainers.families.mira.config import MiraDataConfig
from genk8s_trainers.families.mira.views import pack, squared
from genk8s_trainers.utils.formatting import counted

log = logging.getLogger(__name__)

CAMERA_SUFFIX = ".npy"
_LARGEST_CAMERA_BYTES = 4096
_RIGID_WITHIN = 2e-3
_NEARLY_WHITE = 245


def view_files(files: Sequence[SourceFile]) -> list[SourceFile]:
    """Return all images and camera files, or nothing if no image has a camera."""
    cameras = [file for file in files if file.suffix == CAMERA_SUFFIX]
    images = [file for file in files if file.suffix in IMAGE_SUFFIXES]
    return cameras + images if set(map(_stem, cameras)) & set(map(_stem, images)) else []


def object_items(files: Iterable[SourceFile]) -> list[Item]:
    folders = collections.defaultdict(list)
    for file in files:
        folders[posixpath.dirname(file.name)].append(file)
    # A folder with neither a view nor a numbered file is not an object. It may hold a cover image, for example.
    return [
        Item(name or ".", tuple(found))
        for name, found in folders.items()
        if view_files(found) or any(posixpath.basename(_stem(file)).isdecimal() for file in found)
    ]


def read_object(item: Item, settings: MiraDataConfig, extent: float, value_range: ValueRange | None) -> Record:
    matrices = {_stem(file): file for file in item.files if file.suffix == CAMERA_SUFFIX}
    images = [file for file in item.files if file.suffix != CAMERA_SUFFIX]
    views, stored = [], []
    for file in images:
        try:
            if _stem(file) not in matrices:
                raise BrokenItem(f"it has no camera, {posixpath.basename(_stem(file))}{CAMERA_SUFFIX}")
            matrix, view = _read_matrix(matrices[_stem(file)]), _read_view(file, settings.image_size, value_range)
        except BrokenItem as error:
            log.warning("Skipping the view %r: %s", file.name, error)
            continue
        views.append(view)
        stored.append(matrix)
    for stem in sorted(matrices.keys() - map(_stem, images)):
        log.warning("Skipping the camera %r: it has no image", matrices[stem].name)
    if len(views) < (least := fewest_views(settings)):
        raise BrokenItem(f"it has {counted(len(views), 'usable view')}, and data.views={settings.views} needs {least}")
    return pack(views, _checked_cameras(np.stack(stored), np.stack(views)[..., 3], settings, extent))


def fewest_views(settings: MiraDataConfig) -> int:
    """At least two are needed, because scoring compares with a view other than the input."""
    return max(2, settings.views)


def _stem(file: SourceFile) -> str:
    return posixpath.splitext(file.name)[0]


def _read_matrix(file: SourceFile) -> Array:
    """Read a camera file as a 4x4 matrix, and check that it is a rigid transform."""
    not_a_matrix = BrokenItem("its camera is not a 3x4 or 4x4 matrix of numbers")
    if file.size > _LARGEST_CAMERA_BYTES:
        raise not_a_matrix
    content = file.read()
    try:
        found = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except Exception:
        # NumPy raises many different exception types for a damaged header.
        raise not_a_matrix from None
    if found.shape not in ((3, 4), (4, 4)) or found.dtype.kind not in "fiu":
        raise not_a_matrix
    matrix = np.eye(4)
    matrix[: len(found)] = found
    rotation = matrix[:3, :3]
    if not (
        (np.abs(matrix) < 1e9).all()
        and np.allclose(rotation @ rotation.T, np.eye(3), atol=_RIGID_WITHIN)
        and np.allclose(matrix[3], [0, 0, 0, 1], atol=_RIGID_WITHIN)
        and np.linalg.det(rotation) > 0
    ):
        raise BrokenItem("its camera is not a rigid pose")
    return matrix


def _read_view(file: SourceFile, size: int, value_range: ValueRange | None) -> Pixels:
    image = decode_with_alpha(file.read(), value_range=value_range)
    colours, alpha = squared(on_white(image), size), image.getchannel("A") if image.mode == "RGBA" else None
    silhouette = np.where(colours.min(2) < _NEARLY_WHITE, 255, 0) if alpha is None else squared(alpha, size, "black")
    if not silhouette.any():
        raise BrokenItem("it shows nothing")
    return np.dstack([colours, silhouette.astype(np.uint8)])


def _checked_cameras(stored: Array, silhouettes: Array, settings: MiraDataConfig, extent: float) -> Array:
    """Return the cameras if they fit the silhouettes. If only their inverses fit, the error says so."""
    readings = {
        name: cameras_of(poses, settings.focal_length, settings.principal_point)
        for name, poses in (("world_to_camera", np.linalg.inv(stored)), ("camera_to_world", stored))
    }
    cameras = readings.pop(settings.cameras)
    if not settings.min_agreement or (share := agreement(silhouettes, cameras, extent)) >= settings.min_agreement:
        return cameras
    ((other, inverted),) = readings.items()
    if (better := agreement(silhouettes, inverted, extent)) >= settings.min_agreement:
        raise BrokenItem(
            f"its cameras look inverted: they explain {share:.0%} of its silhouettes, and {better:.0%} with "
            f"data.cameras={other}"
        )
    raise BrokenItem(
        f"its cameras explain only {share:.0%} of its silhouettes; they must be in Blender's axes, with "
        f"data.focal_length={settings.focal_length:g}, around an object within model.extent={extent:g} of the origin"
    )
