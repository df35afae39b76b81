# The released RandAR-XL on ImageNet at 256x256, with LlamaGen's VQ-16 tokenizer.
data: {name: imagenet-llamagen-adm-256_codes, image_size: 256, workers: 2, held_out: 0}
tokenizer: {name: llamagen}
model: {dim: 1280, n_layer: 36, n_head: 20, vocab_size: 16384, block_size: 256, num_classes: 1000}
train: {steps: 360000, global_batch: 1024, micro_batch: 32, precision: bf16}
optim: {lr: 0.0004, beta2: 0.95, weight_decay: 0.05, clip_norm: 1, spike_ratio: 10, spike_after: 100}
schedule: {name: cosine, warmup_steps: 50000, min_ratio: 0.05}
checkpoint: {every_steps: 5000, keep_steps: [50000, 100000, 200000, 300000]}
preview: {every_steps: 2000, count: 32}
sample: {batch: 32, cfg_scales: [1, 4]}
