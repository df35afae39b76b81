# The operator that runs PyTorchJobs. Its CRD is too large for a client-side apply:
#   kubectl apply --server-side -k k8s/prerequisites/training-operator
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - https://github.com/kubeflow/trainer//manifests/overlays/standalone?ref=v1.9.4
