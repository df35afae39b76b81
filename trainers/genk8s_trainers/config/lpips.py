"""Where the weights of LPIPS are. A family that uses it has this section under the name `lpips`."""

from dataclasses import dataclass

from genk8s_trainers.config.settings import setting

NETS = ("alex", "vgg")
SMALLEST_SIDE = {"alex": 31, "vgg": 16}
"""The smallest image side that each network accepts. Its last pooling layer would have no output below this."""
PUBLISHED_FILES = {
    "alex": "alexnet-owt-7be5be79.pth",
    "vgg": "vgg16-397923af.pth",
    "channels": "lpips-0.1.4-py3-none-any.whl",
}


@dataclass
class LpipsConfig:
    folder: str | None = setting(
        None, "Holds the files of LPIPS under their published names; on a cluster <bucket>/weights."
    )
    alex: str | None = setting(None, "torchvision's AlexNet weights; null looks in `lpips.folder`.")
    vgg: str | None = setting(None, "torchvision's VGG-16 weights; null looks in `lpips.folder`.")
    channels: str | None = setting(
        None, "The `lpips` wheel, its alex.pth or vgg.pth, or a folder with those; null looks in `lpips.folder`."
    )

    def location(self, name: str) -> str | None:
        """The location of a network's weights, or with `channels` that of the LPIPS channel weights."""
        given: str | None = getattr(self, name)
        return given or (f"{self.folder.rstrip('/')}/{PUBLISHED_FILES[name]}" if self.folder else None)

    def inputs(self, *nets: str) -> dict[str, str | None]:
        """The files that these networks need, in the form of `Config.inputs`."""
        return {f"lpips.{name}": self.location(name) for name in (*nets, "channels")} if nets else {}

    def use_bucket(self, bucket: str) -> None:
        self.folder = self.folder or f"{bucket}/weights"

    def advice(self, name: str) -> str:
        """How to get a file that is missing."""
        file = PUBLISHED_FILES[name]
        how = (
            f"Get {file} with `pip download --no-deps lpips==0.1.4`"
            if name == "channels"
            else f"Download https://download.pytorch.org/models/{file}"
        )
        where = f"into {self.folder}" if self.folder else "into a folder and add lpips.folder=FOLDER"
        return f"{how}, and put it {where}, or name the file with lpips.{name}=PATH."
