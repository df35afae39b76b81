{{/* The three kinds of workload, the same as cli/genk8s/submission/manifests.py makes. */}}

{{/* This and the next take the job and a role. */}}
{{- define "job.labels" -}}
genk8s.io/job: {{ (first .).name | quote }}
genk8s.io/role: {{ last . }}
{{- end }}

{{- define "job.metadata" -}}
{{- $job := first . -}}
name: {{ print $job.name (get (dict "rendezvous" "-rdzv" "supervisor" "-supervisor") (last .)) | quote }}
namespace: {{ quote $job.namespace }}
annotations:
  genk8s.io/job-id: {{ quote $job.jobId }}
labels:
  {{- include "job.labels" . | nindent 2 }}
{{- end }}

{{- define "job.workloadMetadata" }}
  {{- $metadata := include "job.metadata" (list . "worker") | fromYaml }}
  {{- $facts := dict "task" "train" "family" .family "run" .out "nodes" (printf "%d:%d" .minNodes .maxNodes) }}
  {{- if .isGated }}
    {{- $_ := set $facts "after" (join "," .after) }}
    {{- with .queue }}
      {{- $_ := set $facts "queue" . }}
    {{- end }}
  {{- end }}
  {{- range $name, $value := $facts }}
    {{- $_ := set $metadata.annotations (print "genk8s.io/" $name) $value }}
  {{- end }}
  {{- if .queue }}
    {{- $_ := set $metadata.labels "kueue.x-k8s.io/queue-name" (.isGated | ternary "genk8s-waiting" .queue) }}
    {{- if and (eq .kind "job") (lt .minNodes .maxNodes) }}
      {{- $_ := set $metadata.annotations "kueue.x-k8s.io/job-min-parallelism" (toString .minNodes) }}
      {{- $_ = set $metadata.annotations "kueue.x-k8s.io/job-completions-equal-parallelism" "true" }}
    {{- end }}
    {{- with .priority }}
      {{- $_ := set $metadata.labels "kueue.x-k8s.io/priority-class" . }}
    {{- end }}
  {{- end }}
  {{- include "job.toYaml" $metadata }}
{{- end }}

{{- define "job.kind.pytorchjob" -}}
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  {{- include "job.workloadMetadata" . | nindent 2 }}
spec:
  nprocPerNode: {{ quote .procs }}
  {{- if gt .maxNodes 1 }}
  elasticPolicy:
    minReplicas: {{ .minNodes }}
    maxReplicas: {{ .maxNodes }}
    rdzvHost: {{ .name }}-rdzv
    rdzvPort: 29400
  {{- end }}
  runPolicy:
    cleanPodPolicy: Running
    suspend: {{ or .isGated (not (empty .queue)) }}
    schedulingPolicy:
      minAvailable: {{ .minNodes }}
  pytorchReplicaSpecs:
    Worker:
      replicas: {{ .maxNodes }}
      restartPolicy: ExitCode
      template:
        {{- /* The operator sets restartPolicy itself, and raises a Warning event for each pod whose template has it. */}}
        {{- $pod := include "job.workerPod" . | fromYaml }}
        {{- $_ := unset $pod.spec "restartPolicy" }}
        {{- include "job.toYaml" $pod | nindent 8 }}
{{- end }}

{{- define "job.kind.job" -}}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "job.workloadMetadata" . | nindent 2 }}
spec:
  completions: {{ .maxNodes }}
  parallelism: {{ .maxNodes }}
  suspend: {{ or .isGated (not (empty .queue)) }}
  {{- include "job.indexedSpec" . | nindent 2 }}
{{- end }}

{{/* A List keeps its order. Helm would sort the TrainJob first, and its webhook refuses it without the runtime. */}}
{{- define "job.kind.trainjob" -}}
apiVersion: v1
kind: List
items:
  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: TrainingRuntime
    metadata:
      {{- include "job.metadata" (list . "worker") | nindent 6 }}
    spec:
      mlPolicy: {numNodes: {{ .maxNodes }}, torch: {}}
      template:
        spec:
          replicatedJobs:
            - name: node
              replicas: 1
              template:
                metadata:
                  labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
                spec:
                  {{- include "job.indexedSpec" . | nindent 18 }}
  - apiVersion: trainer.kubeflow.org/v1alpha1
    kind: TrainJob
    metadata:
      {{- include "job.workloadMetadata" . | nindent 6 }}
    spec:
      runtimeRef: {name: {{ quote .name }}, kind: TrainingRuntime}
      suspend: {{ or .isGated (not (empty .queue)) }}
      trainer: {numNodes: {{ .maxNodes }}, numProcPerNode: {{ .procs }}}
{{- end }}

{{- define "job.indexedSpec" -}}
completionMode: Indexed
backoffLimit: 100
backoffLimitPerIndex: 100
podFailurePolicy:
  rules:
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget, status: "True"}]
    - action: FailJob
      onExitCodes: {containerName: {{ .container }}, operator: In, values: [2]}
    - action: Ignore
      onExitCodes: {containerName: {{ .container }}, operator: In, values: [143]}
{{- if lt .minNodes .maxNodes }}
successPolicy:
  rules: [{succeededCount: 1}]
{{- end }}
template:
  {{- include "job.workerPod" . | nindent 2 }}
{{- end }}
