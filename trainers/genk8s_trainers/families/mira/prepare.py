"""Turn a user's object folders or meshes, or generated meshes, into one record for each object."""

import dataclasses
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from genk8s_trainers.data import BrokenItem, Item, Preparer, Record, Source, SourceFile
from genk8s_trainers.data.images import IMAGE_SUFFIXES, Pixels, decode_image
from genk8s_trainers.data.preparer import check_settings
from genk8s_trainers.errors import UserError
from genk8s_trainers.families.mira.cameras import Array, cameras_of, random_poses
from genk8s_trainers.families.mira.config import MiraConfig, MiraDataConfig
from genk8s_trainers.families.mira.folders import CAMERA_SUFFIX, fewest_views, object_items, read_object, view_files
from genk8s_trainers.families.mira.neighbours import BUFFER_SUFFIXES
from genk8s_trainers.families.mira.views import pack
from genk8s_trainers.utils.extras import needing_extra

MESH_SUFFIXES = frozenset({".glb", ".gltf", ".obj", ".ply", ".stl"})
_UNREAD_MESHES = frozenset(
    {".3ds", ".3mf", ".abc", ".blend", ".dae", ".fbx", ".off", ".usd", ".usda", ".usdc", ".usdz"}
)
"""These count as broken, as they would otherwise vanish from the data unnoticed."""
_MATERIAL_SUFFIXES = IMAGE_SUFFIXES | {".mtl", ".tga"}
_READING, _LENS = ("cameras", "up"), ("focal_length", "principal_point")


class ObjectPreparer(Preparer):
    kind = "objects"

    def __init__(self, config: MiraConfig) -> None:
        self._needed_size = max(config.render.size, config.encoder.source_size)
        self._settings = dataclasses.replace(config.data, image_size=max(config.data.image_size, self._needed_size))
        self._extent = config.model.extent
        self._neighbours: dict[str, SourceFile] = {}

    def recipe(self) -> Mapping[str, Any]:
        keys = (*_READING, *_LENS, "image_size", "views_per_object", "distance", "min_agreement")
        given = dataclasses.asdict(self._settings)
        return {key: given[key] for key in keys} | {
            "fewest_views": fewest_views(self._settings),
            "extent": self._extent,
        }

    def check_recipe(self, stored: Mapping[str, Any], location: str) -> None:
        check_settings(_READING, self._settings, stored, location)
        # These must match even if they are defaults, because sampling takes the intrinsics from the settings.
        for key in _LENS:
            if stored[key] != getattr(self._settings, key):
                raise UserError(
                    f"{location} was prepared with data.{key}={stored[key]}. "
                    "Set that value, or prepare the source files again with these settings."
                )
        if stored["image_size"] < self._needed_size:
            raise UserError(
                f"The views of {location} have {stored['image_size']} pixels a side, but these settings need "
                f"{self._needed_size}. Prepare the source files again with these settings."
            )

    def items(self, source: Source) -> Sequence[Item]:
        files = source.files({*MESH_SUFFIXES, f".png with {CAMERA_SUFFIX}"}, _views_or_meshes)
        if meshes := [Item(file.name, (file,)) for file in files if file.suffix in MESH_SUFFIXES | _UNREAD_MESHES]:
            self._neighbours = {file.name.lower(): file for file in files}
            return meshes
        return object_items(files)

    def load(self, item: Item) -> Iterable[Record]:
        if not _is_mesh(item):
            return [read_object(item, self._settings, self._extent, self.value_range)]
        cameras = random_cameras(self._settings, _generator_of(item))
        return [pack(self._rendered(item.files[0], cameras), cameras)]

    def picture(self, item: Item) -> Pixels:
        if _is_mesh(item):
            return self._rendered(item.files[0], random_cameras(self._settings, _generator_of(item))[:1])[0][..., :3]
        view = next((file for file in item.files if file.suffix != CAMERA_SUFFIX), item.files[0])
        return np.asarray(decode_image(view.read(), value_range=self.value_range))

    def _rendered(self, file: SourceFile, cameras: Array) -> Sequence[Pixels]:
        if file.suffix in _UNREAD_MESHES:
            raise BrokenItem(f"{file.suffix} meshes are not read; export it as .glb")
        with needing_extra("mira"):
            from genk8s_trainers.families.mira.casting import render_mesh
            from genk8s_trainers.families.mira.meshes import read_mesh

        return list(
            render_mesh(read_mesh(file, self._neighbours, self._settings.up), cameras, self._settings.image_size)
        )


class ShapePreparer(ObjectPreparer):
    """Prepares the built-in shapes. They are generated, so it reads no source."""

    def recipe(self) -> Mapping[str, Any]:
        return {**super().recipe(), "builtin": "shapes"}

    def items(self, source: Source) -> Sequence[Item]:
        return [Item(f"shape {number}") for number in range(self._settings.builtin_count)]

    def load(self, item: Item) -> Iterable[Record]:
        with needing_extra("mira"):
            from genk8s_trainers.families.mira.casting import render_mesh
            from genk8s_trainers.families.mira.shapes import random_shape

        rng = _generator_of(item)
        cameras = random_cameras(self._settings, rng)
        return [pack(render_mesh(random_shape(rng), cameras, self._settings.image_size), cameras)]


def random_cameras(settings: MiraDataConfig, rng: np.random.Generator) -> Array:
    poses = random_poses(max(settings.views_per_object, settings.views), settings.distance, rng)
    return cameras_of(poses, settings.focal_length, settings.principal_point)


def _is_mesh(item: Item) -> bool:
    return item.files[0].suffix in MESH_SUFFIXES | _UNREAD_MESHES


def _generator_of(item: Item) -> np.random.Generator:
    return np.random.default_rng(xxhash.xxh3_64_intdigest(item.name.encode()))


def _views_or_meshes(files: list[SourceFile]) -> list[SourceFile]:
    """Prefer views to meshes: if a source has both, the views were probably rendered from the meshes."""
    meshes = [file for file in files if file.suffix in MESH_SUFFIXES]
    # A mesh that lies beside its export is the same object.
    stems = {posixpath.splitext(file.name)[0] for file in meshes}
    meshes += [
        each for each in files if each.suffix in _UNREAD_MESHES and posixpath.splitext(each.name)[0] not in stems
    ]
    needed = _MATERIAL_SUFFIXES | (BUFFER_SUFFIXES if any(file.suffix == ".gltf" for file in meshes) else set())
    return view_files(files) or (meshes and meshes + [file for file in files if file.suffix in needed])
