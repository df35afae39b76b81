"""The client: the `genk8s` command, the TorchX component and scheduler, and access to the cluster."""
