import random

import pytest
import torch

from genk8s_trainers.hardware.checksums import digests_of, quick_checksum

CPU = torch.device("cpu")
TYPES = (torch.float32, torch.bfloat16, torch.float64, torch.uint8, torch.complex64)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_any_one_flipped_bit_changes_both_checksums(dtype):
    rng = random.Random(0)
    for _ in range(200):
        count, offset = rng.choice((1, 3, 502, 2008, 4099)), rng.randrange(3)
        content = torch.frombuffer(bytearray(rng.randbytes((count + offset) * dtype.itemsize)), dtype=torch.uint8)
        tensors = {"flipped": content.view(dtype)[offset:], "count": torch.tensor(7), "empty": torch.zeros(0, 3)}
        quick, digests = quick_checksum(tensors.values(), CPU), digests_of(tensors)
        content[rng.randrange(offset * dtype.itemsize, len(content))] ^= 1 << rng.randrange(8)
        assert not quick_checksum(tensors.values(), CPU).equal(quick)
        assert [name for name, digest in digests_of(tensors).items() if digest != digests[name]] == ["flipped"]


def test_the_layout_does_not_matter_but_the_order_does():
    tensor = torch.randn(8, 8, 5, 5)
    turned = tensor.to(memory_format=torch.channels_last)
    assert quick_checksum([tensor], CPU).equal(quick_checksum([turned], CPU))
    same, other, swapped = digests_of({"same": tensor, "other": turned, "swapped": tensor.flip(0)}).values()
    assert same == other != swapped
