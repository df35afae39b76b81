"""The files that a mesh names: its materials, textures and buffers."""

import codecs
import logging
import posixpath
import re
import urllib.parse
from collections.abc import Iterator, Mapping

from genk8s_trainers.data import BrokenItem, SourceFile
from genk8s_trainers.data.images import check_texture

log = logging.getLogger(__name__)

BUFFER_SUFFIXES = frozenset({".bin", ".glbin", ".glbuf"})

_TEXTURE_OPTIONS = re.compile(r"\A(?:-[a-z]+(?:\s+(?:[-+]?[\d.]+|on|off))+\s+)+")
_MOST_FOLDERS = 8


class Neighbours:
    """Looks names up among the source's files, so that a mesh cannot read any other path."""

    def __init__(self, files: Mapping[str, SourceFile], folder: str) -> None:
        """`files` are by their names in lower case."""
        self._files, self._folder = files, folder
        self._material_folder = folder

    def find(self, key: str) -> SourceFile | None:
        return next(filter(None, map(self._files.get, self._places(key))), None)

    def get(self, key: str) -> bytes:
        """A file's content. If it is missing or damaged, warn and raise `FileNotFoundError`."""
        if (file := self.find(key)) is None:
            log.warning("Drawing a mesh in %r without %r, which is not in the source", self._folder or ".", key[:200])
            raise FileNotFoundError(key)
        if file.suffix in BUFFER_SUFFIXES:
            return file.read()
        try:
            if file.suffix == ".mtl":
                self._material_folder = posixpath.dirname(file.name)
                return file.read().removeprefix(codecs.BOM_UTF8)
            # Decode it here, because trimesh would silently skip a damaged texture, or fail on it later.
            check_texture(content := file.read())
        except BrokenItem as error:
            log.warning("Drawing a mesh without %r: %s", file.name, error)
            raise FileNotFoundError(key) from None
        return content

    # trimesh's readers use both forms.
    __getitem__ = get

    def _places(self, key: str) -> Iterator[str]:
        """List the paths to try. Exporters often write a path from their own machine, so its suffixes are tried too."""
        name = _TEXTURE_OPTIONS.sub("", key.strip()).replace("\\", "/")
        for spelling in (name, urllib.parse.unquote(name)):
            steps = spelling.split("/")[-_MOST_FOLDERS:]
            for end in (*("/".join(steps[first:]) for first in range(len(steps))), f"textures/{steps[-1]}"):
                for folder in (self._material_folder, self._folder):
                    yield posixpath.normpath(posixpath.join(folder, end)).lower()
