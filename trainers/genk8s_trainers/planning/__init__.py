"""`genk8s plan`: what a job will need, counted from the engine's own step on tensors that hold nothing."""
