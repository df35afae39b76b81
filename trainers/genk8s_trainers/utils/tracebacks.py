"""Finding the user's own code in a traceback, where frames of genk8s and of libraries would bury it."""

import site
import sysconfig
import traceback
from pathlib import Path

_OURS = Path(__file__).parents[1]


def own_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The frames in a family's files, outermost first."""
    others = [str(_OURS), sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]

    def is_own(path: Path) -> bool:
        is_elsewhere = path.is_absolute() and not any(path.is_relative_to(folder) for folder in others)
        return is_elsewhere or path.is_relative_to(_OURS / "families")

    return [frame for frame in traceback.extract_tb(error.__traceback__) if is_own(Path(frame.filename))]


def located(error: BaseException) -> str:
    """The error, and the last line of the family's code that led to it."""
    places = [f" ({frame.filename}, line {frame.lineno})" for frame in own_frames(error)[-1:]]
    return "".join([f"{type(error).__name__}: {error}", *places])


def own_frames_first(error: BaseException) -> str:
    """The family's frames with the error, and then the whole traceback."""
    whole = "".join(traceback.format_exception(error))
    if not (frames := own_frames(error)):
        return whole
    own = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)])
    return f"In your code (most recent call last):\n{own}\n{whole}"
