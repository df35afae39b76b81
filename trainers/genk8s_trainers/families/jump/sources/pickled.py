"""The plain content of a pickled dictionary, read without unpickling: nothing is imported, built or called."""

import pickletools
from typing import Any

from genk8s_trainers.families.jump.sources.table import damaged

_MOST_PARTS = 1000


def pickled_dict(source: str, content: bytes) -> dict[Any, Any]:
    """Text and numbers are themselves. Any other object is the nested tuple of what it would be made from."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    try:
        for opcode, argument, _ in pickletools.genops(content):
            name, before = opcode.name, opcode.stack_before
            if name == "MARK":
                marks.append(len(stack))
            elif name.endswith("PUT") or name == "MEMOIZE":
                memo[len(memo) if argument is None else argument] = stack[-1]
            elif name.endswith("GET"):
                stack.append(memo[argument])
            elif not before:
                stack += [{} if name == "EMPTY_DICT" else argument] * len(opcode.stack_after)
            else:
                is_marked = pickletools.markobject in before
                start = marks.pop() - before.index(pickletools.markobject) if is_marked else len(stack) - len(before)
                operands, stack[start:] = stack[start:], []
                if name.startswith("SETITEM") and isinstance(operands[0], dict):
                    pairs = zip(operands[1::2], operands[2::2], strict=True)
                    operands[0].update((key, value) for key, value in pairs if isinstance(key, str | bytes))
                    stack.append(operands[0])
                else:
                    stack.append(operands[0] if name == "STOP" else tuple(operands))
    except (ValueError, IndexError, KeyError):
        raise damaged(source, "pickle") from None
    if not isinstance(stack[-1], dict):
        raise damaged(source, "pickle")
    return stack[-1]


def payload(value: Any) -> bytes:
    """The values of a NumPy array or scalar: the longest bytes (text, to Python 2) that it is made from."""
    parts, found = [value], [b""]
    for _ in range(_MOST_PARTS):
        part = parts.pop() if parts else None
        if isinstance(part, tuple):
            parts += part[:_MOST_PARTS]
        elif isinstance(part, bytes | bytearray):
            found.append(bytes(part))
        elif isinstance(part, str) and not (part.isascii() and part.isprintable() and len(part) < 64):
            found.append(part.encode("latin-1", "replace"))
        if not parts:
            break
    return max(found, key=len)
