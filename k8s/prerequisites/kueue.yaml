# A queue of 32 GPUs for namespace ml, where Kueue is installed. Make it the default with jobs.queue=training.
# Kueue admits no pod that requests a resource without a quota, so add any RDMA device or huge pages that jobs ask for.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata:
  name: any-node
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata:
  name: training
spec:
  namespaceSelector: {}
  resourceGroups:
    - coveredResources: [cpu, memory, ephemeral-storage, nvidia.com/gpu]
      flavors:
        - name: any-node
          resources:
            - {name: cpu, nominalQuota: 384}
            - {name: memory, nominalQuota: 4Ti}
            - {name: ephemeral-storage, nominalQuota: 16Ti}
            - {name: nvidia.com/gpu, nominalQuota: 32}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata:
  name: training
  namespace: ml
spec:
  clusterQueue: training
