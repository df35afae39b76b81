"""The format of a checkpoint's tensors: cutting them into shards, writing those and reading them back."""
