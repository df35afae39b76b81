# Images and the local test cluster.
