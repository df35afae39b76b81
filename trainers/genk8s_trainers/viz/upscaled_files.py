"""Which of a user's files are upscaled, and what the results are called."""

import collections
import logging
import posixpath

from genk8s_trainers.data import Source, SourceFile
from genk8s_trainers.data.images import IMAGE_SUFFIXES

log = logging.getLogger(__name__)

GRID_FILE = "grid.png"


def input_files(location: str, scale: int) -> list[SourceFile]:
    """List the images to upscale.

    Earlier results are skipped, or writing into the input folder would upscale them again.
    """
    results = set[str]()

    def pick(files: list[SourceFile]) -> list[SourceFile]:
        images = [file for file in files if file.suffix in IMAGE_SUFFIXES]
        names = {file.name: posixpath.basename(file.name) for file in images}
        ours = {f"{start}_x{scale}.png" for name in names.values() for start in (name, posixpath.splitext(name)[0])}
        results.update(path for path, name in names.items() if name in ours)
        sheets = {path for path, name in names.items() if name == GRID_FILE}
        # A grid is ours if it lies with results, or with the numbered samples of another run.
        drawn = results | {path for path, name in names.items() if name == "000000.png"}
        sheets = {path for path in sheets if any(other.startswith(path.removesuffix(GRID_FILE)) for other in drawn)}
        return [file for file in images if file.name not in results and file.name not in sheets]

    files = Source(location).files(IMAGE_SUFFIXES, pick)
    if results:
        log.warning("Skipping earlier results, such as %r. To upscale those, give them alone.", min(results))
    return files


def result_names(files: list[SourceFile], scale: int) -> dict[str, str]:
    """Name each result. `cats/a.jpg` gives `cats/a_x4.png`, or `cats/a.jpg_x4.png` if there is also a `cats/a.png`."""
    stems = {file.name: posixpath.splitext(file.name)[0] for file in files}
    uses = collections.Counter(name.casefold() for name in [*stems, *stems.values()])
    return {
        name: f"{(stem if uses[stem.casefold()] == 1 else name).lstrip('/')}_x{scale}.png"
        for name, stem in stems.items()
    }
