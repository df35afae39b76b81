"""Turn the bytes of a user's file into text. The encoding is never guessed, as a wrong guess garbles it silently."""

from genk8s_trainers.errors import UserError

UTF8 = "utf-8"


def decode_text(content: bytes, source: str, encoding: str = UTF8, setting: str | None = None) -> str:
    """The text without its byte-order mark. `setting` is the key by which the user can name another encoding."""
    try:
        text = content.decode(encoding).removeprefix("\ufeff")
        # UTF-16 without a byte-order mark is valid UTF-8, but every other character is NUL.
        if "\0" not in text[:4]:
            return text
    except UnicodeError:
        pass
    other = f", or name its encoding, such as {setting}=cp1252, cp1251 or utf-16" if setting else ""
    raise UserError(f"{source} is not text in the encoding {encoding.upper()}. Save it as UTF-8{other}.")
