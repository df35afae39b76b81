"""What runs at the desk: the command, the TorchX component and scheduler, and the cluster client."""
