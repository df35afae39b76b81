import runpy

from genk8s_trainers import __version__
from tests.support.programs import ROOT


def test_the_images_follow_the_lock_and_the_families():
    for path, text in runpy.run_path(str(ROOT / "images/pin.py"))["generated_files"]().items():
        assert path.read_text() == text, "Run `make image-requirements`."


def test_the_bake_file_tags_this_version():
    assert f'variable "TAG" {{ default = "{__version__}" }}' in (ROOT / "images/docker-bake.hcl").read_text()
