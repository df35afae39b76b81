"""Telling the user that the samples of a batch differ in size."""

from collections.abc import Iterable, Sequence

from genk8s_trainers.errors import UserError

_HOW_TO_CROP = (
    "Crop them in your preparer's convert(image): return {'pixels': center_crop(image, SIZE)}, "
    "from genk8s_trainers.data.images.crops."
)


def check_one_shape(field: str, shapes: Iterable[Sequence[int]], how_to_crop: str = _HOW_TO_CROP) -> None:
    """`how_to_crop` is the advice if the field looks like images."""
    first, *others = dict.fromkeys(map(tuple, shapes))
    if others:
        advice = how_to_crop if len(first) > 2 else "Cut or pad them to one length, in the data or in your own batches."
        raise UserError(f"One batch has samples of different sizes: {field} is {first} and {others[0]}.\n{advice}")
