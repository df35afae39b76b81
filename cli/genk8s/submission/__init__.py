"""From a job's description, through TorchX, to checked objects on a cluster."""
