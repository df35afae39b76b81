"""The tensors of a checkpoint: cutting them into shards, saving them in the background and reading them back."""
