"""RandAR's code grids in LitData."""

import numpy as np
import torch
from litdata import StreamingDataLoader, StreamingDataset, TokensLoader
from litdata.streaming import Cache, downloader, item_loader


def write(records, folder, chunk_bytes):
    """A record becomes one row of tokens, which LitData maps into memory. That is its fastest form."""
    cache = Cache(str(folder), chunk_bytes=chunk_bytes, item_loader=TokensLoader())
    for number, record in enumerate(records):
        cache[number] = np.append(record["codes"], record["label"]).astype(np.uint16)
    cache.done()
    cache.merge()


def batches(url, cache, cache_bytes, batch, shape, workers, ahead):
    """One epoch, with the batches that RandAR's own data set makes."""
    # Its S3 client refuses plain HTTP without this, and MinIO here has no certificate.
    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = "true"
    # It sometimes waits for a chunk that it has evicted. The benchmark then tries again, so let it fail soon.
    item_loader._MAX_WAIT_TIME = 5
    rng = np.random.default_rng(0)

    def collate(rows):
        rows = np.stack(rows)
        codes = rows[:, :-1].reshape(-1, *shape)[np.arange(len(rows)), rng.integers(shape[0], size=len(rows))]
        return {
            "codes": torch.from_numpy(codes.astype(np.int64)),
            "labels": torch.from_numpy(rows[:, -1].astype(np.int64)),
        }

    dataset = StreamingDataset(
        url,
        cache_dir=str(cache),
        item_loader=TokensLoader(block_size=int(np.prod(shape)) + 1),
        shuffle=True,
        max_cache_size=cache_bytes,
        max_pre_download=ahead,
    )
    return StreamingDataLoader(dataset, batch_size=batch, num_workers=workers, collate_fn=collate)
