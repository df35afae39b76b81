# LlamaGen's VQ-8 on ImageNet at 256x256, with its adversarial and perceptual terms left off.
data: {name: imagenet, workers: 8, held_out: 0}
model: {encoder_ch_mult: [1, 2, 2, 4], decoder_ch_mult: [1, 2, 2, 4]}
train: {epochs: 40, global_batch: 128, micro_batch: 8, precision: bf16, channels_last: true}
optim: {name: adam, lr: 0.0001, beta2: 0.95, clip_norm: 1}
schedule: {name: constant}
checkpoint: {every_steps: 5000}
preview: {every_steps: 2000}
sample: {batch: 16}
