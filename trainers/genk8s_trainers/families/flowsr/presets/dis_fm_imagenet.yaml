# The released student of the preset ir_fm_imagenet. It needs distill.teacher.
data: {name: imagenet256, resize_size: 256, held_out: 0.001, workers: 8}
model: {num_channels: 256, num_res_blocks: 2, attention_resolutions: [32, 16, 8]}
ir: {sigma_pertubation: 0.2, calc_LPIPS: true}
fm_model: {use_cond: true, distilled: true}
loss: {type: l2}
train: {steps: 100000, global_batch: 8, micro_batch: 2, seed: 42, channels_last: true}
optim: {name: adam, lr: 0.0001}
schedule: {name: constant_with_warmup, warmup_steps: 500}
checkpoint: {every_steps: 2000, snapshot_every: 10000}
log: {every_steps: 100}
preview: {every_steps: 500}
eval: {every_steps: 500, count: 0, held_out_count: 100, batch: 4}
sample: {batch: 16}
