# Seconds on made-up stripes: for tests, and for trying a cluster.
data: {builtin: stripes, image_size: 8, val_img_size: 12}
model: {img_size: 8, num_channels: 16, channel_mult: [1, 1], num_res_blocks: 1, attention_resolutions: [], num_head_channels: 16, use_group_norm: false}
ir: {scale_factor: 2, sigma_pertubation: 0.9}
loss: {type: l2}
train: {steps: 40, global_batch: 8, micro_batch: 4}
optim: {name: adam, lr: 0.005}
log: {every_steps: 10}
preview: {count: 4}
eval: {count: 0}
sample: {use_ode_sampler: euler, sample_N: 2}
