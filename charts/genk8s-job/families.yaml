# Written by `make charts`.
randar:
  keys: [train.steps, train.epochs, train.stop_at, train.global_batch, train.micro_batch, train.seed, train.exact,
    train.device, train.precision, train.tf32, train.compile, optim.name, optim.lr, optim.beta1, optim.beta2, optim.eps,
    optim.weight_decay, optim.clip_norm, optim.spike_norm, optim.spike_after, schedule.name, schedule.warmup_steps,
    schedule.min_ratio, schedule.cycles, ema.decay, ema.warmup, checkpoint.every_steps, checkpoint.every_seconds,
    checkpoint.keep_last, checkpoint.keep_every, checkpoint.keep_steps, checkpoint.retry_seconds, recovery.max_failures,
    recovery.hang_seconds, recovery.long_hang_seconds, data.path, data.name, data.workers, data.allow_change, data.cache_gib,
    data.prepare_in, data.held_out, data.max_broken, data.builtin, data.image_size, data.crop, data.crop_range,
    log.every_steps, preview.every_steps, preview.count, eval.every_steps, eval.count, eval.held_out_count, eval.batch,
    eval.guidance, eval.encoder, eval.resolution, track.wandb, track.wandb_project, track.wandb_entity, track.tensorboard,
    track.close_seconds, metrics.port, sample.seed, sample.batch, sample.ema, sample.classes, sample.steps, sample.cfg_scales,
    sample.temperature, sample.top_k, sample.top_p, sample.extrapolate, sample.spatial_cfg_scales, sample.spatial_masking_ratio,
    sample.ntk_boundary, sample.input, sample.mask, sample.box, sample.extend, sample.size, sample.npz, model.dim,
    model.n_layer, model.n_head, model.n_kv_head, model.multiple_of, model.ffn_dim_multiplier, model.rope_base,
    model.norm_eps, model.vocab_size, model.block_size, model.num_classes, model.class_dropout_prob, model.position_order,
    model.initializer_range, model.token_dropout_p, model.attn_dropout_p, model.resid_dropout_p, model.ffn_dropout_p,
    model.drop_path_rate, model.grad_checkpointing, tokenizer.path, tokenizer.step, tokenizer.name, tokenizer.folder,
    tokenizer.codebook_l2_norm, tokenizer.patch, tokenizer.codes]
  presets: [demo, randar_l_0.3b_llamagen, randar_l_0.3b_maskgit, randar_xl_0.7b_llamagen, tiny]
vq:
  keys: [train.steps, train.epochs, train.stop_at, train.global_batch, train.micro_batch, train.seed, train.exact,
    train.device, train.precision, train.tf32, train.compile, optim.name, optim.lr, optim.beta1, optim.beta2, optim.eps,
    optim.weight_decay, optim.clip_norm, optim.spike_norm, optim.spike_after, schedule.name, schedule.warmup_steps,
    schedule.min_ratio, schedule.cycles, ema.decay, ema.warmup, checkpoint.every_steps, checkpoint.every_seconds,
    checkpoint.keep_last, checkpoint.keep_every, checkpoint.keep_steps, checkpoint.retry_seconds, recovery.max_failures,
    recovery.hang_seconds, recovery.long_hang_seconds, data.path, data.name, data.workers, data.allow_change, data.cache_gib,
    data.prepare_in, data.held_out, data.max_broken, data.builtin, data.image_size, data.crop_range, log.every_steps,
    preview.every_steps, preview.count, eval.every_steps, eval.count, eval.held_out_count, eval.batch, eval.guidance,
    eval.encoder, eval.resolution, track.wandb, track.wandb_project, track.wandb_entity, track.tensorboard, track.close_seconds,
    metrics.port, sample.seed, sample.batch, sample.ema, sample.input, model.ch, model.encoder_ch_mult, model.decoder_ch_mult,
    model.z_channels, model.codebook_size, model.codebook_embed_dim, model.codebook_l2_norm, model.commit_loss_beta,
    model.entropy_loss_ratio, model.dropout_p]
  presets: [demo, tiny, vq16, vq8]
