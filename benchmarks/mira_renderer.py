"""MIRA's renderer vs. one that samples the planes first.

Both render 48x48 rays of one object with the sizes of `base`, forward and backward in float32, as one chunk. Ours
applies the field's first layer to the planes; the peer, like the original, applies it to every point. Times are the
medians of five turns. Memory is what the backward pass keeps.
"""

import copy

import torch

from benchmarks._timing import medians
from genk8s_trainers.distributed.world import pick_device
from genk8s_trainers.families.mira import FAMILY
from genk8s_trainers.families.mira.cameras import cameras_of, turntable_poses
from genk8s_trainers.families.mira.field import Field, plane_coordinates, sample_plane
from genk8s_trainers.families.mira.renderer import Renderer

SIZE = 48


class SamplingFirst(Field):
    def prepare(self, planes):
        return planes.transpose(0, 1)

    def forward(self, prepared, points):
        hidden = torch.cat([features.mT for features in map(sample_plane, prepared, plane_coordinates(points))], -1)
        for layer in self.net:
            hidden = layer(hidden)
        return self.outputs(hidden)


def kept_bytes(work):
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    return sum(storage.nbytes() for storage in storages.values())


def measure(folder):
    config, device = FAMILY.resolve("base"), pick_device("auto")
    ours = Renderer(config.model, config.render).to(device).eval()
    peer = copy.deepcopy(ours)
    peer.decoder.__class__ = SamplingFirst
    side = 2 * config.model.triplane_feat_res
    planes = torch.randn(1, 3, config.model.triplane_dim, side, side, device=device, requires_grad=True)
    cameras = torch.from_numpy(cameras_of(turntable_poses(1), config.data.focal_length, 0.5))[None].to(device)
    renders = [lambda renderer=renderer: renderer(planes, cameras, SIZE).rgb for renderer in (ours, peer)]
    torch.testing.assert_close(*(render() for render in renders), rtol=0, atol=1e-4)
    fast, slow = medians([lambda render=render: render().sum().backward() for render in renders], 5, device)
    yield "Time", f"{fast:.3g} s vs. {slow:.3g} s ({slow / fast:.2f}x faster)"
    small, large = (kept_bytes(render) / 1e6 for render in renders)
    yield "Memory", f"{small:.0f} MB vs. {large:.0f} MB ({small / large:.0%})"
