"""What `genk8s prepare jump` does. A row's record holds only its values that are not 0."""

import dataclasses
import logging
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from genk8s_trainers.data import HELD_OUT, TRAIN, Item, Preparer, Record, Source, SourceFile
from genk8s_trainers.data.images import Pixels, labelled_items
from genk8s_trainers.data.preparer import check_settings
from genk8s_trainers.errors import UserError, unknown
from genk8s_trainers.families.jump.builtin import builtin_table
from genk8s_trainers.families.jump.data_config import BUILTINS, IMAGE_LAYOUTS, PUBLISHED_IMAGES, JumpDataConfig
from genk8s_trainers.families.jump.metadata import DOCUMENTS, IMAGES, RATINGS, TABLE
from genk8s_trainers.families.jump.sources.binary_tables import read_array
from genk8s_trainers.families.jump.sources.documents import read_documents, read_ratings, read_words
from genk8s_trainers.families.jump.sources.images import read_images, read_sprites
from genk8s_trainers.families.jump.sources.layouts import SUFFIXES, find_layout, suffix_of
from genk8s_trainers.families.jump.sources.table import (
    Table,
    check_no_dates,
    check_size,
    content_of,
    joined,
    without_ids,
    without_total,
)
from genk8s_trainers.utils.text import UTF8

log = logging.getLogger(__name__)

BUILTIN_PREFIX = "builtin:"
_BLOCKS = 64
_FORMS = {"table": TABLE, "movielens": RATINGS} | dict.fromkeys(IMAGE_LAYOUTS, IMAGES)


class JumpPreparer(Preparer):
    kind = "jump samples"
    batch_size = 1024

    def __init__(self, settings: JumpDataConfig) -> None:
        self._settings = settings
        self._layout, self._files, self._builtin = "table", list[SourceFile](), ""
        self._lock = threading.Lock()
        self._read: Any = None

    def recipe(self) -> Mapping[str, Any]:
        settings = dataclasses.asdict(self._settings)
        # `sheet` and `encoding` enter the recipe only when they are set, so that data prepared without them stay valid.
        if settings["table"]["sheet"] is None:
            del settings["table"]["sheet"]
        keys = ["table", "text", "image_size"] + ["encoding"] * (settings["encoding"] != UTF8)
        recipe = {key: settings[key] for key in keys} | {"layout": self._layout}
        return recipe | ({"builtin": self._builtin, "synthetic": settings["synthetic"]} if self._builtin else {})

    def check_recipe(self, stored: Mapping[str, Any], location: str) -> None:
        settings = self._settings
        keys = ["layout", "image_size"] if stored.get("layout") == "pictures" else ["layout"]
        check_settings([*keys, "encoding"], settings, {"encoding": UTF8, **stored}, location)
        for name, section in {"table": settings.table, "text": settings.text}.items():
            check_settings(vars(section), section, {"sheet": None, **stored.get(name, {})}, location, f"data.{name}")

    def items(self, source: Source) -> Sequence[Item]:
        """List the items.

        A table is a fixed number of blocks, so that checking for a prepared copy needs no parsing.
        """
        blocks = [Item(f"block {number}", label=number) for number in range(_BLOCKS)]
        if source.location.startswith(BUILTIN_PREFIX):
            self._builtin = source.location.removeprefix(BUILTIN_PREFIX)
            if self._builtin not in BUILTINS:
                raise unknown("built-in data", self._builtin, BUILTINS)
            return blocks

        def pick(files: Sequence[SourceFile]) -> list[SourceFile]:
            layout, wanted = find_layout(files, source.location, self._settings)
            layouts.update(dict.fromkeys(map(id, wanted), layout))
            return wanted

        layouts = dict[int, str]()
        self._files = files = source.files(SUFFIXES, pick)
        self._layout, *others = sorted({layouts[id(file)] for file in files})
        if others:
            raise UserError(f"Some of {source} hold {self._layout}, and others {others[0]}. Give sources of one kind.")
        if self._layout in ("mnist", "cifar10"):
            splits = (HELD_OUT if "t10k" in file.name or "test_batch" in file.name else TRAIN for file in files)
            return [Item(file.name, (file,), split=split) for file, split in zip(files, splits, strict=True)]
        if self._layout in ("pictures", "celeba"):
            return labelled_items(source, files, "kept")[0]
        if self._layout in ("movielens", "dsprites") and len(files) > 1:
            raise UserError(f"{source.location} holds both {files[0].name} and {files[1].name}. Point to one of them.")
        return blocks

    def info(self) -> Mapping[str, Any]:
        info: dict[str, Any] = {"form": _FORMS.get(self._layout, DOCUMENTS), "layout": self._layout}
        if info["form"] == IMAGES:
            side = self._settings.image_size
            return info | {"shape": list(PUBLISHED_IMAGES.get(self._layout, (3, side, side)))}
        table = self._whole()
        origin = {key: value for key, value in self.recipe().items() if key in ("builtin", "synthetic")}
        return info | origin | {"shape": [table.values.shape[1]], "names": table.names}

    def load(self, item: Item) -> Iterable[Record]:
        if item.files:
            images = read_images(self._layout, item.files[0], self._settings.image_size, self.value_range)
            return (item.captioned({"pixels": image}) for image in images)
        whole = self._whole()
        count = len(whole) if self._layout == "dsprites" else whole.values.shape[0]
        first, last = (count * edge // _BLOCKS for edge in (item.label, item.label + 1))
        if self._layout == "dsprites":
            return ({"bits": sprite} for sprite in whole[first:last])
        block = whole.values[first:last]
        block.sort_indices()
        block.eliminate_zeros()
        columns, values, ends = block.indices.astype(np.int32), block.data.astype(np.float32), block.indptr.tolist()
        spans = (slice(ends[row], ends[row + 1]) for row in range(last - first))
        return ({"columns": columns[span], "values": values[span]} for span in spans)

    def picture(self, item: Item) -> Pixels:
        planes = next(read_images(self._layout, item.files[0], self._settings.image_size, self.value_range))
        return np.ascontiguousarray(np.broadcast_to(planes.transpose(1, 2, 0), (*planes.shape[1:], 3)))

    def _whole(self) -> Any:
        """Return the whole table or sprite array that the blocks are cut from. The first thread that asks reads it."""
        with self._lock:
            if self._read is None:
                try:
                    self._read = read_sprites(self._files[0]) if self._layout == "dsprites" else self._table()
                except UserError as error:
                    self._read = error
        if isinstance(self._read, UserError):
            raise self._read
        return self._read

    def _table(self) -> Table:
        files, settings = self._files, self._settings
        if self._builtin:
            return builtin_table(self._builtin, settings.synthetic)
        if self._layout == "movielens":
            return read_ratings(files[0], settings.encoding)
        if self._layout == "words":
            return read_words(files)
        if self._layout != "table":
            return read_documents(self._layout, files, settings)
        # Training on prepared data should not wait for pyarrow to load.
        from genk8s_trainers.families.jump.sources.text_tables import read_table

        tables: list[Table] = []
        for file in files:
            if suffix_of(file) in (".npy", ".npz"):
                array = read_array(file.name, content_of(file), settings.table)
                tables.append(Table(without_total(file.name, array.values), array.names))
            else:
                tables.append(read_table(file.name, content_of(file), settings))
            columns = {(tuple(table.names), table.values.shape[1]) for table in (tables[0], tables[-1])}
            if len(columns) > 1 or suffix_of(file) != suffix_of(files[0]):
                raise UserError(f"{files[0].name} and {file.name} are not parts of one table. Point to one of them.")
            check_size(file.name, sum(table.values.shape[0] for table in tables), 0)
        if len(files) > 1:
            log.warning("Joining the rows of %d files, from %s to %s.", len(files), files[0].name, files[-1].name)
        name, parts = files[0].name, [table.values for table in tables]
        whole = Table(joined(name, parts), tables[0].names)
        table = without_ids(name, whole, settings.table, [part.shape[0] for part in parts])
        check_no_dates(name, table, settings.table)
        return table
