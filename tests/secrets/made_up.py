"""Secrets that open nothing. They are built at run time, so that no scanner takes them for real."""

import base64
import random
import string


def opaque(length=32, seed=0, alphabet=string.ascii_letters + string.digits):
    return "".join(random.Random(seed).choices(alphabet, k=length))


def key_lines(seed=0):
    body = base64.b64encode(random.Random(seed).randbytes(152)).decode()
    return [body[start : start + 64] for start in range(0, len(body), 64)]


def private_key(seed=0):
    label = " ".join(["RSA", "PRIVATE", "KEY"])
    return "\n".join([f"-----BEGIN {label}-----", *key_lines(seed), f"-----END {label}-----", ""])


def url(password, scheme="https"):
    return f"{scheme}://me:{password}@example.test/a"


HUB_TOKEN = "hf" + "_" + opaque(34, 1)
TOKENS = [
    HUB_TOKEN,
    "ghp" + "_" + opaque(36, 2),
    "AK" + "IA" + opaque(16, 3, string.ascii_uppercase),
    "sk" + "-proj-" + opaque(48, 4),
    ".".join(["ey" + "J" + opaque(20, 5), "ey" + "J" + opaque(30, 6), opaque(40, 7)]),
]
