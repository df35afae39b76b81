# The paper's CIFAR-10 model: 60 million parameters, 1,404,000 updates.
data: {name: cifar10, workers: 2}
diffusion: {timesteps: 1000, lbd: null, z_rescale: true, clip_min: 0, clip_max: 1}
model:
  hid_channels: 256
  ch_multipliers: [1, 1, 1]
  num_res_blocks: 3
  apply_attn: [false, true, true]
  drop_rate: 0.2
  resample_with_res: true
  scale_shift: true
train: {epochs: 3600, global_batch: 128, micro_batch: 64, seed: 1234, channels_last: true}
optim: {lr: 0.0002, weight_decay: 0.001, clip_norm: 1.0}
schedule: {first_update: 1}
ema: {decay: 0.9999, first_update: 1}
checkpoint: {keep_every: 234000}
log: {every_steps: 100}
preview: {every_steps: 23400, count: 64}
