# The paper's RandAR-L: as randar_l_0.3b_llamagen, but at a constant rate and on ten crops of each image.
data: {name: imagenet-llamagen-ten-crop-256_codes, image_size: 256, crop: ten-crop, workers: 2, held_out: 0}
tokenizer: {name: llamagen}
model: {dim: 1024, n_layer: 24, n_head: 16, vocab_size: 16384, block_size: 256, num_classes: 1000}
train: {steps: 360000, global_batch: 1024, micro_batch: 64, precision: bf16}
optim: {lr: 0.0004, beta2: 0.95, weight_decay: 0.05, clip_norm: 1, spike_ratio: 10, spike_after: 100}
schedule: {name: constant}
checkpoint: {every_steps: 5000, keep_steps: [50000, 100000, 200000, 300000]}
preview: {every_steps: 2000, count: 32}
sample: {batch: 32, cfg_scales: [1, 3.4]}
