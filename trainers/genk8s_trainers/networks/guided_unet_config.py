"""The settings of the guided-diffusion UNet, under the names that its users know. Free of torch."""

from dataclasses import dataclass

from genk8s_trainers.config import setting
from genk8s_trainers.errors import UserError

GROUPS = 32
MOST_LEVELS = 14
USUAL_MULTIPLIERS: dict[int, list[float]] = {
    32: [1, 2, 2, 2],
    64: [1, 2, 3, 4],
    128: [1, 1, 2, 3, 4],
    256: [1, 1, 2, 2, 4, 4],
    512: [0.5, 1, 1, 2, 2, 4, 4],
}


@dataclass
class GuidedUNetConfig:
    """A family subclasses this. `image_size` in its methods is the side that the network is designed for."""

    num_channels: int = setting(
        128, "The base width, of which each level has a multiple.", minimum=2, maximum=8192, fixed=True
    )
    channel_mult: list[float] = setting(
        [],
        "Those multiples; every level but the last halves the sides. Empty takes the usual ones for the image size.",
        minimum=0,
        maximum=64,
        fixed=True,
    )
    num_res_blocks: int = setting(2, "Residual blocks in a level.", minimum=1, maximum=64, fixed=True)
    attention_resolutions: list[int] = setting(
        [32, 16, 8], "The levels with attention, by their sides at the image size.", minimum=1, maximum=8192, fixed=True
    )
    num_head_channels: int = setting(
        64, "Width of an attention head; -1 uses `num_heads`.", minimum=-1, maximum=65536, fixed=True
    )
    num_heads: int = setting(1, "Attention heads, if `num_head_channels` is -1.", minimum=1, maximum=1024, fixed=True)
    num_heads_upsample: int = setting(
        -1, "The same on the way up; -1 is `num_heads`.", minimum=-1, maximum=1024, fixed=True
    )
    use_scale_shift_norm: bool = setting(True, "Time scales and shifts a block's features, or is added.", fixed=True)
    resblock_updown: bool = setting(True, "Change size in residual blocks, or else by one convolution.", fixed=True)
    use_group_norm: bool = setting(True, "False leaves out every group norm.", fixed=True)
    use_attention: bool = setting(True, "False leaves out all attention, the middle block's too.", fixed=True)
    dropout: float = setting(0.1, "Dropout in the residual blocks.", minimum=0, maximum=0.99)
    use_checkpoint: bool = setting(False, "Save memory by computing each block again in the backward pass.")

    def widths(self, image_size: int) -> list[int]:
        return [int(self.num_channels * factor) for factor in self.channel_mult or USUAL_MULTIPLIERS[image_size]]

    def stride(self, image_size: int) -> int:
        """The sides of an input must be multiples of this."""
        return 1 << (len(self.widths(image_size)) - 1)

    def attends(self, level: int, image_size: int) -> bool:
        return self.use_attention and any(image_size // side == 1 << level for side in self.attention_resolutions)

    def heads(self, width: int, upward: bool = False) -> int:
        if self.num_head_channels != -1:
            return width // self.num_head_channels
        return self.num_heads_upsample if upward and self.num_heads_upsample != -1 else self.num_heads

    def check_unet(self, image_size: int, section: str = "model") -> None:
        """Raise `UserError` if these settings, which the config holds under `section`, make no network."""
        if not self.channel_mult and image_size not in USUAL_MULTIPLIERS:
            sizes = ", ".join(map(str, USUAL_MULTIPLIERS))
            raise UserError(f"Set {section}.channel_mult: it has defaults for sides of {sizes}, not {image_size}.")
        if len(self.channel_mult) > MOST_LEVELS:
            raise UserError(f"{section}.channel_mult must have at most {MOST_LEVELS} levels, as each halves the sides.")
        if self.num_channels % 2:
            raise UserError(f"{section}.num_channels={self.num_channels} must be even.")
        if 0 in (self.num_head_channels, self.num_heads_upsample):
            raise UserError(f"{section}.num_head_channels and {section}.num_heads_upsample must be positive or -1.")
        widths = self.widths(image_size)
        for level, width in enumerate(widths):
            has = f"{section}.num_channels and {section}.channel_mult give level {level} a width of {width}"
            if width < 1 or (self.use_group_norm and width % GROUPS):
                raise UserError(f"{has}, which must be a positive multiple of {GROUPS}.")
            if self.attends(level, image_size) or (self.use_attention and level == len(widths) - 1):
                by_width = self.num_head_channels != -1
                for key in ("num_head_channels",) if by_width else ("num_heads", "num_heads_upsample"):
                    if width % getattr(self, key):
                        raise UserError(f"{has}, which must be a multiple of {section}.{key}={getattr(self, key)}.")
