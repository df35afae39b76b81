"""MIRA's settings. Those of the network keep the original's names."""

from dataclasses import dataclass, field

from genk8s_trainers.config import Config, DataConfig, EvalConfig, SampleConfig, setting
from genk8s_trainers.config.lpips import NETS, SMALLEST_SIDE, LpipsConfig
from genk8s_trainers.errors import UserError
from genk8s_trainers.inputs import is_hub_name

BLENDER_FOCAL_LENGTH = 35 / 32


@dataclass
class EncoderConfig:
    name: str | None = setting(
        "facebook/dino-vitb16",
        "The frozen ViT: a hub name, a folder or an s3:// URL; null takes patches of pixels as they are.",
        fixed=True,
    )
    source_size: int = setting(128, "Side of the image that the encoder sees.", minimum=4, maximum=2048, fixed=True)
    add_pixels: bool = setting(
        False, "Give each token its pixels and place too; a ViT tells little colour.", fixed=True
    )


@dataclass
class ModelConfig:
    camera_embed_dim: int = setting(
        1024, "Width of the source camera's embedding.", minimum=1, maximum=65536, fixed=True
    )
    decoder_hidden_dim: int = setting(1024, "Width of the transformer.", minimum=1, maximum=65536, fixed=True)
    num_layers: int = setting(6, "Layers of the transformer.", minimum=1, maximum=1024, fixed=True)
    num_heads: int = setting(8, "Heads of each attention.", minimum=1, maximum=1024, fixed=True)
    triplane_feat_res: int = setting(
        32, "Tokens along a plane; it has twice as many texels.", minimum=1, maximum=512, fixed=True
    )
    triplane_dim: int = setting(80, "Channels of a plane.", minimum=1, maximum=4096, fixed=True)
    field_dim: int = setting(64, "Width of the MLP that gives density and colour.", minimum=1, maximum=4096, fixed=True)
    extent: float = setting(1.0, "The planes span the cube from -extent to extent.", minimum=0.01, fixed=True)
    density_gain: float = setting(1.0, "Scales the raw density, so surfaces harden sooner.", minimum=0.01, fixed=True)
    init: str = setting("original", "The first weights; `smooth` ones suit short runs.", choices=("original", "smooth"))
    dropout: float = setting(0.1, "Dropout in the transformer's MLPs.", minimum=0, maximum=0.99)


@dataclass
class RenderConfig:
    size: int = setting(128, "Side of the views that are supervised and scored.", minimum=11, maximum=2048)
    samples_per_ray: int = setting(
        128, "Half are spread evenly, and half where those found matter.", minimum=8, maximum=8192
    )
    chunk_points: int = setting(
        2**21, "Most points evaluated at once. Training computes each chunk again for its gradient.", minimum=1
    )


@dataclass
class LossConfig:
    lpips_weight: float = setting(2.0, "Weight of LPIPS, where the squared error has 1; it needs weights.", minimum=0)
    lpips_net: str = setting("alex", "The network of LPIPS, in the loss and in `eval`.", choices=NETS)
    mask_weight: float = setting(0.0, "Weight of the squared error between opacity and silhouette.", minimum=0)
    patch_size: int | None = setting(
        None, "Supervise a random square of this many pixels a side.", minimum=1, maximum=2048
    )
    patch_stride: int = setting(
        1, "That square takes every n-th pixel, and so covers more of the view.", minimum=1, maximum=2048
    )


@dataclass
class MiraDataConfig(DataConfig):
    builtin: str | None = setting(
        None, "What to train on without `data.path`: rendered meshes, or balls.", choices=("shapes", "balls")
    )
    builtin_count: int = setting(1000, "Objects that `data.builtin` makes.", minimum=2, maximum=10**6)
    views: int = setting(4, "Views of an object in one sample. The first is also the input.", minimum=1, maximum=256)
    views_per_object: int = setting(
        32, "Views rendered of each mesh, and samples of each object in an epoch.", minimum=2, maximum=1024
    )
    image_size: int = setting(192, "Side at which preparing stores the views.", minimum=8, maximum=2048)
    min_crop_area: float = setting(
        1.0, "Each view is cropped to between this share of its area and all of it.", minimum=0.05, maximum=1
    )
    cameras: str = setting(
        "world_to_camera", "What the .npy files hold.", choices=("world_to_camera", "camera_to_world")
    )
    focal_length: float = setting(BLENDER_FOCAL_LENGTH, "Of all views, as a share of the longer side.", minimum=0.01)
    principal_point: float = setting(0.5, "Where the optical axis meets a view.", minimum=0, maximum=1)
    min_agreement: float = setting(
        0.8, "Skip an object if other views explain less of its silhouettes; 0 is off.", minimum=0, maximum=1
    )
    distance: list[float] = setting([1.5, 3.0], "Least and greatest distance of a mesh's cameras.", minimum=1)
    up: str = setting(
        "auto", "A mesh's upward axis; `auto` is z for PLY and STL, otherwise y.", choices=("auto", "y", "z")
    )


@dataclass
class MiraEvalConfig(EvalConfig):
    views: int = setting(4, "Views scored for each held-out object, none of them the input.", minimum=1, maximum=256)
    clip: str | None = setting(None, "A CLIP model, for `clip_similarity`: a hub name, a folder or an s3:// URL.")


@dataclass
class MiraSampleConfig(SampleConfig):
    input: str | None = setting(None, "An image, or a folder or archive of them; null takes held-out objects.")
    camera: list[float] = setting([0.0, -2.0, 0.0], "From where the input looks at the origin; z is up.")
    formats: list[str] = setting(
        ["mp4", "ply", "glb"], "The turntable's and the mesh's files.", choices=("mp4", "gif", "ply", "glb")
    )
    size: int | None = setting(None, "Side of the turntable; null is `render.size`.", minimum=2, maximum=2048)
    frames: int = setting(160, "Frames of the turntable, which takes four seconds.", minimum=4, maximum=960)
    mesh_size: int = setting(384, "Points along each side of the density grid.", minimum=4, maximum=1024)
    mesh_threshold: float = setting(3.0, "The density at the mesh's surface.", minimum=0.001)


@dataclass
class MiraConfig(Config):
    data: MiraDataConfig = field(default_factory=MiraDataConfig)
    eval: MiraEvalConfig = field(default_factory=MiraEvalConfig)
    sample: MiraSampleConfig = field(default_factory=MiraSampleConfig)
    encoder: EncoderConfig = field(default_factory=EncoderConfig)
    model: ModelConfig = field(default_factory=ModelConfig)
    render: RenderConfig = field(default_factory=RenderConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lpips: LpipsConfig = field(default_factory=LpipsConfig)

    def check(self) -> None:
        super().check()
        model, loss, data = self.model, self.loss, self.data
        if model.decoder_hidden_dim % model.num_heads:
            raise UserError(
                f"model.decoder_hidden_dim={model.decoder_hidden_dim} must be a multiple of "
                f"model.num_heads={model.num_heads}."
            )
        if loss.patch_size and (span := (loss.patch_size - 1) * loss.patch_stride + 1) > self.render.size:
            raise UserError(
                f"A patch spans {span} pixels, more than render.size={self.render.size}. "
                "Lower loss.patch_size or loss.patch_stride."
            )
        if loss.lpips_weight and (loss.patch_size or self.render.size) < SMALLEST_SIDE[loss.lpips_net]:
            raise UserError(
                f"LPIPS with {loss.lpips_net} needs {SMALLEST_SIDE[loss.lpips_net]} pixels a side. Raise "
                f"{'loss.patch_size' if loss.patch_size else 'render.size'}, or set loss.lpips_weight=0."
            )
        if len(data.distance) != 2 or data.distance[0] > data.distance[1]:
            raise UserError("data.distance must be the least and the greatest distance, such as [1.5,3].")
        if len(self.sample.camera) != 3 or not any(self.sample.camera[:2]):
            raise UserError("sample.camera must be x, y and z of a point off the z axis, such as [0,-2,0].")

    def inputs(self) -> dict[str, str | None]:
        found = super().inputs() if self.data.builtin else {"data.path": self.data.path}
        found |= self.lpips.inputs(self.loss.lpips_net) if self.loss.lpips_weight else {}
        models = {"encoder.name": self.encoder.name, "eval.clip": self.eval.clip if self.eval.every_steps else None}
        return found | {key: place for key, place in models.items() if place and not is_hub_name(place)}

    def use_bucket(self, bucket: str) -> None:
        if self.loss.lpips_weight:
            self.lpips.use_bucket(bucket)

    def scores_lpips(self) -> bool:
        """Whether LPIPS can be scored: its weights are given, and the views are large enough for it."""
        return bool(self.lpips.location(self.loss.lpips_net)) and self.render.size >= SMALLEST_SIDE[self.loss.lpips_net]
