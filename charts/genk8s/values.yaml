# After a change here, `make charts` writes the schema and the README's table from these comments.

# Holds runs/, data/ and weights/, as `s3://bucket` or `s3://bucket/prefix`.
# @schema {pattern: "^(s3://[-\\w.]+(/.*)?)?$"}
bucket: ""
# The URL of an S3 server other than AWS's.
# @schema {pattern: "^(https?://[^@\\s]+)?$"}
endpoint: ""
# The bucket's region.
region: ""
# Leave the pods' user and group ids to the cluster, as OpenShift demands. Otherwise they are 1000.
openshift: false

image:
  # A family's image is `REGISTRY/genk8s-FAMILY:TAG`.
  # @schema image
  registry: ""
  # By default the chart's version.
  # @schema tag
  tag: ""
  # Names of Secrets for pulling the images.
  # @schema names
  pullSecrets: []

credentials:
  # A Secret whose keys become the pods' environment: `AWS_ACCESS_KEY_ID`, `AWS_SECRET_ACCESS_KEY`, `WANDB_API_KEY`...
  # @schema name
  existingSecret: ""
  # With `secretAccessKey`, makes that Secret instead. Leave all three empty for cloud identity.
  accessKeyId: ""
  # Helm keeps this in its release record, so prefer `existingSecret`.
  secretAccessKey: ""

serviceAccount:
  # Create the service account. Set this to false if it exists already.
  create: true
  # The pods' account. It has no role, and its API token is not mounted.
  # @schema {$ref: name, minLength: 1}
  name: genk8s
  # For cloud identity, such as `eks.amazonaws.com/role-arn`.
  # @schema texts
  annotations: {}

researchers:
  # Users who get the role `genk8s-researcher`.
  # @schema {items: {type: string, minLength: 1}}
  users: []
  # Groups that get it.
  # @schema {items: {type: string, minLength: 1}}
  groups: []
  # Service accounts of this namespace that get it.
  # @schema names
  serviceAccounts: []
  # Let them list nodes, so that `submit` and `status` can tell whether a pod fits, and read Kueue's quotas and flavors. Takes ClusterRoles.
  readNodes: true
  # Let them write ConfigMaps, this chart's included, where `submit --via helm` records its releases.
  helm: true

jobs:
  # What `submit` creates by default, outside a queue. `job` needs no operator.
  # @schema {enum: [pytorchjob, job, trainjob]}
  kind: pytorchjob
  # The default Kueue LocalQueue.
  # @schema label
  queue: ""
  # Labels that every worker's node must have.
  # @schema labels
  nodeSelector: {}
  # Tolerations that every worker gets.
  # @schema tolerations
  tolerations: []
  # Nodes come on demand, so a pod that fits none of the present ones gets a warning and is not refused.
  autoscaling: false
  # Give workers `prometheus.io/scrape` annotations.
  scrapeAnnotations: false
  # Request `ephemeral-storage` for each pod's cache. A quota or a Kueue queue must then cover that resource.
  requestDisk: true
  rdma:
    # What each pod of a job with GPUs on several nodes asks for, such as `vpc.amazonaws.com/efa: 4`.
    # @schema resources
    resources: {}
    # Give those pods `IPC_LOCK` too. Turn it off where the nodes do not limit locked memory.
    ipcLock: true

rendezvous:
  # Where each job's small rendezvous pod runs. It avoids spot nodes by itself.
  # @schema labels
  nodeSelector: {}
  # Its tolerations.
  # @schema tolerations
  tolerations: []

supervisor:
  # Make the account of the small pod that starts a job `--after` another, and frees the GPUs of one below MIN.
  enabled: true

networkPolicy:
  # Let only a job's own pods reach its rendezvous and its ranks. `/metrics` stays open.
  enabled: true

monitoring:
  # Whether to make the Prometheus operator's PodMonitor and PrometheusRule. `auto` does where its CRDs exist.
  # @schema {enum: [auto, always, never]}
  operator: auto
  # Labels by which the operator's Prometheus selects those two objects, such as `release: kube-prometheus-stack`.
  # @schema labels
  labels: {}
  # The time between two scrapes.
  # @schema {pattern: "^[1-9][0-9]*[sm]$"}
  interval: 15s
  alerts:
    # Make the PrometheusRule.
    enabled: true
    # Where people can read the manual's monitoring page. Each alert links to its section there.
    runbook: docs/monitoring.md
  dashboards:
    # Put the Grafana dashboards in a ConfigMap.
    enabled: true
    # Labels by which Grafana's sidecar finds that ConfigMap.
    # @schema labels
    labels: {grafana_dashboard: "1"}

s3:
  # Run a one-pod MinIO for trying things out. It supplies `bucket`, `endpoint` and the credentials.
  enabled: false
  # The server's image, which must have `sh` and `minio`. By default `REGISTRY/genk8s-s3:TAG`.
  # @schema image
  image: ""
  # The size of its volume, which outlives the release.
  # @schema {$ref: memory, minLength: 1}
  size: 20Gi
  # The volume's storage class. By default the cluster's.
  # @schema name
  storageClass: ""

test:
  # `helm test` writes to the bucket from this family's image.
  # @schema {$ref: label, minLength: 1}
  family: randar
