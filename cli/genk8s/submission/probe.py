"""Whether a store takes writes. `helm test` runs this in a pod: python -m genk8s.submission.probe URL."""

import secrets
import sys

from genk8s_trainers.errors import Genk8sError
from genk8s_trainers.store import Store, open_store

_START_UP_SECONDS = 60.0


def probe(store: Store) -> None:
    """Try each kind of request that a run needs, and leave nothing behind."""
    key = f".probe-{secrets.token_hex(8)}"
    store.write(key, b"")
    store.delete([key])
    store.children(f"{key}/")
    try:
        # The store checks that the server honours the condition.
        store.create(key, b"")
    finally:
        store.delete([key])


if __name__ == "__main__":
    try:
        probe(open_store(sys.argv[1], _START_UP_SECONDS))
    except Genk8sError as error:
        sys.exit(f"genk8s: {error}")
    print(f"Pods can write to {sys.argv[1]}.")
