# All of genk8s's pods meet this level, unless a job asks for --ipc-lock.
apiVersion: v1
kind: Namespace
metadata:
  name: ml
  labels:
    pod-security.kubernetes.io/enforce: restricted
