# The released student of the preset ffhq. It needs distill.teacher.
data: {name: ffhq256, resize_size: 256, held_out: 0.002, workers: 8}
model: {num_channels: 128, num_res_blocks: 1, attention_resolutions: [16]}
ir: {sigma_pertubation: 0.1}
fm_model: {use_cond: true, distilled: true}
loss: {type: l2}
train: {steps: 40000, global_batch: 32, micro_batch: 4, seed: 42, channels_last: true}
optim: {name: adam, lr: 0.00001}
schedule: {name: constant_with_warmup, warmup_steps: 500}
checkpoint: {every_steps: 5000, snapshot_every: 20000}
log: {every_steps: 100}
preview: {every_steps: 500}
eval: {every_steps: 500, count: 0, held_out_count: 100, batch: 4}
sample: {batch: 16}
