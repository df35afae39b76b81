# All of genk8s's pods meet this level, unless they get IPC_LOCK for RDMA.
apiVersion: v1
kind: Namespace
metadata:
  name: ml
  labels:
    pod-security.kubernetes.io/enforce: restricted
