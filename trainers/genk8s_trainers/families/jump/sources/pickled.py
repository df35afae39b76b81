"""Load the pickled dictionaries of CIFAR-10 and of the original's vocabulary, through an allow-list."""

import io
import pickle
from typing import Any

from genk8s_trainers.errors import UserError
from genk8s_trainers.families.jump.sources.table import damaged


class RawArray:
    """Stands in for a NumPy array, scalar or dtype. The real ones would let a file forge pointers to objects."""

    def __init__(self, *parts: Any) -> None:
        self.__setstate__(parts)

    def __setstate__(self, parts: tuple[Any, ...]) -> None:
        self.content = next((part for part in reversed(parts) if isinstance(part, bytes | bytearray)), b"")


_NUMPY = ("ndarray", "dtype", "core.multiarray._reconstruct", "core.multiarray.scalar", "core.numeric._frombuffer")
_ALLOWED: dict[str, Any] = {f"numpy.{name}": RawArray for name in _NUMPY}
# Protocol 2 has no opcode for bytes, and writes them as this call.
_ALLOWED["_codecs.encode"] = lambda text, _: text.encode("latin-1")


def pickled_dict(source: str, content: bytes) -> dict[Any, Any]:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if allowed := _ALLOWED.get(f"{module.replace('._core', '.core')}.{name}"):
                return allowed
            raise UserError(
                f"{source} holds a Python object ({f'{module}.{name}'[:100]!r}), and loading that could run code. "
                "Give the file as it was published."
            )

    try:
        return dict(Unpickler(io.BytesIO(content), encoding="bytes").load())
    except UserError:
        raise
    except Exception:
        # The unpickler raises many different exception types for damaged files.
        raise damaged(source, "pickle") from None
