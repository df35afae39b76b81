# Minutes on two cores: a one-step student of the demo. It needs distill.teacher.
data: {builtin: photos, image_size: 32, val_img_size: 256}
# Without norms and attention, what it learns on small crops holds for images of any size.
model:
  img_size: 32
  num_channels: 24
  channel_mult: [1, 1]
  num_res_blocks: 1
  resblock_updown: false
  use_group_norm: false
  use_attention: false
  dropout: 0
ir: {sigma_pertubation: 0.1}
fm_model: {distilled: true}
loss: {type: l2}
train: {steps: 1000, global_batch: 8, micro_batch: 8, channels_last: true}
optim: {name: adam, lr: 0.001, beta2: 0.99}
schedule: {name: cosine, warmup_steps: 50, min_ratio: 0.02}
ema: {decay: 0.99}
checkpoint: {every_seconds: 30}
log: {every_steps: 100}
preview: {every_steps: 1000, count: 3}
eval: {count: 0}
