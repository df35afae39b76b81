# After a change here, `make charts` writes the schema and the README's table from these comments.

# The model family.
# @schema {$ref: label, minLength: 1}
family: randar
# Your own code instead: a script such as `./train.py`, or `./file.py:Name`. It is in `code`, or else in the image.
# @schema {pattern: "^([^-].*\\.[pP][yY](:[^:/]+)?)?$"}
file: ""
# A script's own arguments. The launcher replaces `$GENK8S_OUTPUT` in them with the output folder.
# @schema {items: {type: string}}
args: []
# The URL of your code, which `genk8s upload` prints.
# @schema {pattern: "^(s3://.+\\.zip)?$"}
code: ""
# The URL of the lock of the packages that pods install, which `genk8s upload --requirements` prints.
# @schema {pattern: "^(s3://.+\\.lock\\.json)?$"}
requirements: ""
# By default the family's main preset, or the settings of a fork or an import.
preset: ""
# Settings, each as `key=value`.
# @schema {items: {type: string, pattern: "^[^-=][^=]*="}}
overrides: []
# Check the family, the preset and the keys. Turn it off for a family that this chart does not know.
checkSettings: true
# Pods: N, or `"MIN:MAX"` for an elastic job.
# @schema {type: [integer, string], minimum: 1, maximum: 1000, pattern: "^[1-9]\\d{0,3}(:[1-9]\\d{0,3})?$"}
nodes: 1
# GPUs in each pod.
# @schema {minimum: 0}
gpus: 0
# Processes in each pod; 0 is one for each GPU, or one.
# @schema {minimum: 0}
procs: 0
# By default the platform's image of the family, or its base image for a `file`.
# @schema image
image: ""
# The run: an `s3://` URL, or a path on one of `volumes`. By default `<bucket>/runs/<release>`.
# @schema {pattern: "^(s3://[-\\w.]+(/.*)?|/.*)?$"}
out: ""
# `pytorchjob`, `job` or `trainjob`. By default the platform's, or in a queue `job`.
# @schema kind
kind: ""
# Must be new each time the job is created, as its outcome is stored under it. By default random, and kept by upgrades.
# @schema tag
jobId: ""
# Cores that each pod reserves.
# @schema {type: [number, string], minimum: 0.001, pattern: "^(\\d+(\\.\\d{1,3})?m?)?$"}
cpu: ""
# Memory of each pod, reserved and capped, such as `64Gi`.
# @schema memory
memory: ""
# Environment variables. Quote a value with a fraction or an exponent.
# @schema {$ref: texts, propertyNames: {pattern: "^[A-Za-z_]\\w*$"}}
env: {}
# Volume claims to mount, each with `claim`, `path` and perhaps `readOnly`.
# @schema volumes
volumes: []
# Seconds that a pod gets to save before it is killed.
# @schema {minimum: 1}
grace: 120
# Secrets whose keys become environment variables, in addition to the platform's.
# @schema names
secrets: []
# By default the platform's.
# @schema name
serviceAccount: ""
# Secrets for pulling the image, in addition to the platform's.
# @schema names
pullSecrets: []
# Labels that the workers' nodes must have, in addition to the platform's.
# @schema labels
nodeSelector: {}
# The workers' tolerations, in addition to the platform's.
# @schema tolerations
tolerations: []
# Tolerate the taints that clouds put on spot nodes.
spot: false
# A Kueue LocalQueue. By default the platform's.
# @schema label
queue: ""
# Jobs that must finish first, each as `NAME` or `NAME/JOB_ID`. If one fails or does not exist, this job fails.
# @schema {items: {type: string, pattern: "^[a-z][-a-z0-9]*(/[-\\w.]+)?$"}}
after: []
# Seconds below MIN after which the job frees its nodes for as long; 0 is never. With GPUs 1800.
# @schema {type: [integer, "null"], minimum: 0}
patience: null
# In a queue a WorkloadPriorityClass, otherwise a PriorityClass.
# @schema label
priority: ""
# Further resources of each pod, such as `vpc.amazonaws.com/efa: 4` or `hugepages-2Mi: 5Gi`.
# @schema resources
resources: {}
# Let the workers lock memory, as RDMA needs. Only a privileged namespace allows it.
ipcLock: false
# Do without the RDMA devices that the platform gives to a job with GPUs on several nodes.
noRdma: false

# Merged over the workers' pod template, in which our container is called `worker`. The API server checks its fields.
podPatch:
  # Labels and annotations.
  # @schema {additionalProperties: true}
  metadata: {}
  # Any part of a pod's spec.
  # @schema {additionalProperties: true}
  spec: {}

# What is set here replaces the entry of the ConfigMap `genk8s-defaults`.
platform:
  # The platform's `bucket`.
  # @schema {pattern: "^(s3://[-\\w.]+(/.*)?)?$"}
  bucket: ""
  # The platform's `endpoint`.
  endpoint: ""
  # The platform's `region`.
  region: ""
  # The platform's `image.registry`.
  # @schema image
  imageRegistry: ""
  # The platform's `image.tag`.
  # @schema tag
  imageTag: ""
  # The platform's `image.pullSecrets`.
  # @schema names
  pullSecrets: []
  # The Secret with the platform's credentials.
  # @schema name
  secret: ""
  # The platform's `serviceAccount.name`.
  # @schema name
  serviceAccount: ""
  # `genk8s-supervisor`, if the platform has `supervisor.enabled`.
  # @schema name
  supervisorAccount: ""
  # The platform's `jobs.kind`.
  # @schema kind
  kind: ""
  # The platform's `jobs.queue`.
  # @schema label
  queue: ""
  # The platform's `jobs.nodeSelector`.
  # @schema labels
  nodeSelector: {}
  # The platform's `jobs.tolerations`.
  # @schema tolerations
  tolerations: []
  # The platform's `jobs.scrapeAnnotations`.
  # @schema {type: [boolean, "null"]}
  scrapeAnnotations: null
  # The platform's `jobs.rdma.resources`.
  # @schema resources
  rdmaResources: {}
  # The platform's `jobs.rdma.ipcLock`.
  # @schema {type: [boolean, "null"]}
  rdmaIpcLock: null
  # The platform's `jobs.requestDisk`.
  # @schema {type: [boolean, "null"]}
  requestDisk: null
  # The platform's `openshift`.
  # @schema {type: [boolean, "null"]}
  openshift: null
  # The platform's `rendezvous.nodeSelector`.
  # @schema labels
  rendezvousNodeSelector: {}
  # The platform's `rendezvous.tolerations`.
  # @schema tolerations
  rendezvousTolerations: []
  # The platform's `networkPolicy.enabled`.
  # @schema {type: [boolean, "null"]}
  networkPolicy: null
