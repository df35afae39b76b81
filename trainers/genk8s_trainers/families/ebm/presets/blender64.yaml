# The original's shipped launch: cubes, spheres and cylinders at 64x64, with 16 images on each of 2 GPUs.
data: {name: blender64, class_names: [cube, sphere, cylinder], workers: 2, held_out: 0}
model: {num_channels: 128, num_res_blocks: 3, channel_mult: [1, 2, 3, 4], use_scale_shift_norm: false}
train: {epochs: 50, global_batch: 32, micro_batch: 32, seed: 42, channels_last: true}
optim: {name: adamw, lr: 0.0001, clip_norm: 0}
schedule: {name: constant}
preview: {every_steps: 2000, count: 9, guidance: 8}
sample: {batch: 16}
