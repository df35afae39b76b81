# Minutes on one core: an upsampler from 12x12 images, such as those of the preset shapes, to 24x24.
data: {builtin: shapes, image_size: 24}
model:
  form: epsilon
  upscale_factor: 2
  label_encoder: none
  num_channels: 16
  channel_mult: [1, 2, 2]
  num_res_blocks: 1
  attention_resolutions: []
  num_head_channels: 32
  resblock_updown: false
  use_group_norm: false
  dropout: 0
diffusion: {steps: 100}
train: {steps: 2500, global_batch: 8, micro_batch: 8}
optim: {name: adam, lr: 0.003, beta2: 0.99}
schedule: {name: cosine, warmup_steps: 50, min_ratio: 0.05}
ema: {decay: 0.99}
checkpoint: {every_seconds: 30}
log: {every_steps: 100}
preview: {every_steps: 500}
sample: {respacing: 40, variance: fixed_small}
