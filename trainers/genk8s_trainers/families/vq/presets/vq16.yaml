# LlamaGen's VQ-16 on ImageNet at 256x256, by its own recipe. Re-seeding is our addition.
data: {name: imagenet, workers: 8, held_out: 0}
model: {encoder_ch_mult: [1, 1, 2, 2, 4], decoder_ch_mult: [1, 1, 2, 2, 4]}
loss: {lpips_weight: 1}
adversarial: {enabled: true}
reseed: {enabled: true}
train: {epochs: 40, global_batch: 128, micro_batch: 8, precision: bf16, channels_last: true}
optim: {name: adam, lr: 0.0001, beta2: 0.95, clip_norm: 1}
schedule: {name: constant}
checkpoint: {every_steps: 5000}
preview: {every_steps: 2000}
sample: {batch: 16}
