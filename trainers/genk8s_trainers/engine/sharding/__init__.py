"""Training with the model, its gradients, the optimiser's state and the average cut over a node's processes."""
