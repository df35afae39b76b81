# Minutes on one core: 12x12 images of a coloured shape, whose label names its colour or its shape.
data: {builtin: shapes, image_size: 12}
model:
  num_channels: 16
  channel_mult: [1, 2, 2]
  num_res_blocks: 1
  attention_resolutions: []
  num_head_channels: 32
  resblock_updown: false
  use_group_norm: false
  dropout: 0
  label_dropout: 0.2
diffusion: {steps: 100}
train: {steps: 1500, global_batch: 16, micro_batch: 16}
optim: {name: adam, lr: 0.003, beta2: 0.99}
schedule: {name: cosine, warmup_steps: 50, min_ratio: 0.05}
ema: {decay: 0.99}
checkpoint: {every_seconds: 30}
log: {every_steps: 100}
preview: {every_steps: 500}
sample: {respacing: 40, moves: 3, guidance: 2}
