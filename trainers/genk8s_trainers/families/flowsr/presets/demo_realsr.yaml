# Minutes on two cores: 4x, for photographs that are blurred, noisy and compressed.
data: {builtin: photos, image_size: 48, val_img_size: 256, swap_colours: true}
# A third level lets it see past the noise of the small image.
model:
  img_size: 48
  num_channels: 16
  channel_mult: [1, 1, 1]
  num_res_blocks: 1
  resblock_updown: false
  use_group_norm: false
  use_attention: false
  dropout: 0
# So small a network has room only for the flow's first step. For the whole flow, use the preset realsr.
ir: {degradation: realsr, sigma_pertubation: 0.02}
fm_model: {flow_t_schedule: t0}
loss: {type: l1}
train: {steps: 1500, global_batch: 8, micro_batch: 8, channels_last: true}
optim: {name: adam, lr: 0.002, beta2: 0.99}
schedule: {name: cosine, warmup_steps: 50, min_ratio: 0.02}
ema: {decay: 0.99}
checkpoint: {every_seconds: 30}
log: {every_steps: 100}
preview: {every_steps: 1000, count: 3}
eval: {every_steps: 1000, count: 0}
sample: {use_ode_sampler: one_step}
