"""The GPUs whose memory and peak rate are known."""

import dataclasses

from genk8s_trainers.config.schema import TrainConfig


@dataclasses.dataclass(frozen=True)
class Card:
    name: str
    gib: float
    """What the driver reports, rounded down."""
    tflops: float
    """Dense and in 16 bits, from NVIDIA's data sheets."""

    def peak_flops(self, train: TrainConfig) -> float:
        # TF32 has half the peak of the 16-bit types.
        return self.tflops * 1e12 / (2 if train.precision == "fp32" else 1)


CARDS = (
    Card("B200", 179, 2250),
    Card("H200-NVL", 140, 835),
    Card("H200", 140, 989),
    Card("H100-NVL", 93, 835),
    Card("H100-PCIe", 79, 756),
    Card("H100", 79, 989),
    Card("A100-40GB", 39, 312),
    Card("A100", 79, 312),
    Card("L40S", 44, 362),
    Card("L40", 44, 181),
    Card("L4", 22, 121),
)


def card_named(name: str) -> Card | None:
    """The first whose words are all in `name`, which may be a device's, such as `NVIDIA A100-SXM4-40GB`."""
    words = set(name.upper().replace("-", " ").split())
    # A GH200 and a GB200 hold the GPUs of those names.
    words |= {word.removeprefix("G") for word in words}
    return next((card for card in CARDS if words.issuperset(card.name.upper().split("-"))), None)
