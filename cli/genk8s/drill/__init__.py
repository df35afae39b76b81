"""`genk8s drill`: proving the promises on a cluster, or on this machine."""
