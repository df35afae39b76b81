# Seconds on made-up stripes: for tests, and for trying a cluster.
data: {builtin: stripes, image_size: 8}
model:
  num_channels: 8
  channel_mult: [1, 1]
  num_res_blocks: 1
  attention_resolutions: []
  num_head_channels: 8
  resblock_updown: false
  use_group_norm: false
  label_dropout: 0.25
diffusion: {steps: 100}
train: {steps: 40, global_batch: 32, micro_batch: 8}
optim: {name: adam, lr: 0.01}
log: {every_steps: 10}
preview: {count: 4}
sample: {respacing: 5, moves: 2}
