{{/* The pod templates, the same as cli/genk8s/submission/pods.py makes. Each takes the completed job. */}}

{{/* How each cloud labels its spot nodes. Where they are tainted, it is under the same key. */}}
{{- define "job.spotNodes" -}}
cloud.google.com/gke-spot: "true"
eks.amazonaws.com/capacityType: SPOT
karpenter.sh/capacity-type: spot
kubernetes.azure.com/scalesetpriority: spot
{{- end }}

{{/* The kubelet expands $(NAME), and turns $$ into $. */}}
{{- define "job.literal" -}}
{{ include "job.text" . | replace "$" "$$" | quote | replace "<no value>" `\x3cno value>` }}
{{- end }}

{{- define "job.workerPod" }}
  {{- $pod := include "job.plainWorkerPod" . | fromYaml }}
  {{- include "job.patch" (list $pod .podPatch) }}
  {{- /* Reset after the patch: genk8s finds the pods by label, and the operator finds the container by name. */}}
  {{- include "job.patch" (list $pod.metadata (dict "labels" (dict "genk8s.io/job" .name "genk8s.io/role" "worker"))) }}
  {{- $_ := set (first $pod.spec.containers) "name" .container }}
  {{- include "job.completeEnvironment" (list . $pod) }}
{{- end }}

{{- define "job.rendezvousPod" }}
  {{- include "job.completeEnvironment" (list . (include "job.plainRendezvousPod" . | fromYaml)) }}
{{- end }}

{{/* Takes the job and a pod. Prints the pod, with the variables that depend on what a value or the patch has set. */}}
{{- define "job.completeEnvironment" }}
  {{- $container := first (last .).spec.containers }}
  {{- $env := $container.env | default list }}
  {{- $given := list }}
  {{- range $env }}
    {{- $given = append $given .name }}
  {{- end }}
  {{- $endpoint := (first .).platform.endpoint }}
  {{- if and $endpoint (not (has "AWS_ENDPOINT_URL_S3" $given)) (not (has "AWS_ENDPOINT_URL" $given)) }}
    {{- $env = append $env (dict "name" "AWS_ENDPOINT_URL_S3" "value" (replace "$" "$$" $endpoint)) }}
  {{- end }}
  {{- $limits := dig "resources" "limits" dict $container | keys | join "\n" }}
  {{- if not (or (has "NVIDIA_VISIBLE_DEVICES" $given) (regexMatch `(?m)^nvidia\.com/|gpu` $limits)) }}
    {{- $env = append $env (dict "name" "NVIDIA_VISIBLE_DEVICES" "value" "void") }}
  {{- end }}
  {{- $_ := set $container "env" $env }}
  {{- include "job.toYaml" (last .) }}
{{- end }}

{{/* The ephemeral storage to request, with room for the cache. */}}
{{- define "job.disk" }}
  {{- $wanted := "" }}
  {{- range .overrides }}
    {{- $wanted = hasPrefix "data.cache_gib=" . | ternary (trimPrefix "data.cache_gib=" .) $wanted }}
  {{- end }}
  {{- if and (regexMatch `^\d{1,6}(\.\d*)?$` $wanted) (not (hasKey .env "GENK8S_CACHE")) }}
    {{- ceil $wanted | add 10 }}Gi
  {{- else }}
    {{- gt .gpus 0 | ternary "30Gi" "3Gi" }}
  {{- end }}
{{- end }}

{{- define "job.plainWorkerPod" }}
{{- $limits := dict }}
{{- $rdma := and (gt .gpus 0) (gt .maxNodes 1) (not .noRdma) .platform.rdmaResources | default dict }}
{{- range $name, $amount := merge (dict "memory" .memory "nvidia.com/gpu" .gpus) .resources $rdma }}
  {{- if $amount }}
    {{- $_ := set $limits $name (include "job.text" $amount) }}
  {{- end }}
{{- end }}
{{- $tolerations := concat .platform.tolerations .tolerations }}
{{- $taints := concat (gt .gpus 0 | ternary (list "nvidia.com/gpu") list) (.spot | ternary (include "job.spotNodes" . | fromYaml | keys | sortAlpha) list) }}
{{- range $taints }}
  {{- $tolerations = append $tolerations (dict "key" . "operator" "Exists" "effect" "NoSchedule") }}
{{- end -}}
metadata:
  labels: {sidecar.istio.io/inject: "false"}
  {{- if and .platform.scrapeAnnotations .metricsPort }}
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: {{ quote .metricsPort }}
  {{- end }}
spec:
  containers:
    - name: worker
      args:
        - -m
        - genk8s_trainers.launcher
        {{- $preset := empty .preset | ternary (list "--default-preset" "main") (list "--preset" .preset) }}
        {{- $size := list "--nodes" (printf "%d:%d" .minNodes .maxNodes) "--procs" .procs "--grace" (max (sub .grace 5) 1) }}
        {{- $size = gt .gpus 0 | ternary (list "--gpus" .gpus) list | concat $size }}
        {{- $meeting := gt .maxNodes 1 | ternary (list "--rendezvous" (print .name "-rdzv:29400")) list }}
        {{- $own := empty .code | ternary list (list "--code" .code) }}
        {{- $own = empty .requirements | ternary list (list "--requirements" .requirements) | concat $own }}
        {{- $own = empty .args | ternary list (prepend .args "--") | concat $own }}
        {{- range concat (list (.file | default .family)) .overrides $preset (list "--name" .name "--job-id" .jobId) $size $meeting (list "--out" .out) $own }}
        - {{ include "job.literal" . }}
        {{- end }}
      {{- with .metricsPort }}
      ports:
        - {name: metrics, containerPort: {{ . }}}
      {{- end }}
      resources:
        requests:
          {{- $gpus := int .gpus }}
          cpu: {{ include "job.text" .cpu | default (ternary (mul 2 $gpus) "250m" (gt $gpus 0)) | quote }}
          memory: {{ .memory | default (ternary (printf "%dGi" (mul 8 $gpus)) "1Gi" (gt $gpus 0)) | quote }}
          {{- with get $limits "ephemeral-storage" | default (and .platform.requestDisk (include "job.disk" .)) }}
          ephemeral-storage: {{ quote . }}
          {{- end }}
        {{- with $limits }}
        limits: {{ toJson . }}
        {{- end }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities:
          drop: [ALL]
          {{- if or .ipcLock (and $rdma .platform.rdmaIpcLock) }}
          add: [IPC_LOCK]
          {{- end }}
      {{- include "job.container" . | nindent 6 }}
  restartPolicy: Never
  terminationGracePeriodSeconds: {{ int .grace }}
  {{- if and .priority (not .queue) }}
  priorityClassName: {{ quote .priority }}
  {{- end }}
  {{- include "job.podSpec" . | nindent 2 }}
  {{- include "job.place" (list (mergeOverwrite dict .platform.nodeSelector .nodeSelector) $tolerations) | nindent 2 }}
{{- end }}

{{- define "job.plainRendezvousPod" -}}
metadata:
  labels:
    sidecar.istio.io/inject: "false"
    {{- include "job.labels" (list . "rendezvous") | nindent 4 }}
  annotations:
    cluster-autoscaler.kubernetes.io/safe-to-evict: "false"
    karpenter.sh/do-not-disrupt: "true"
spec:
  containers:
    - name: rendezvous
      args: [-m, genk8s_trainers.rendezvous, --port, "29400", --job-id, {{ quote .jobId }}, --out, {{ include "job.literal" .out }}]
      ports:
        - {name: rendezvous, containerPort: 29400}
      resources:
        requests: {cpu: 50m, memory: 256Mi{{ if .platform.requestDisk }}, ephemeral-storage: 256Mi{{ end }}}
        limits: {memory: 256Mi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      {{- include "job.container" . | nindent 6 }}
  restartPolicy: OnFailure
  affinity:
    nodeAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          preference:
            matchExpressions:
              {{- range $label, $value := include "job.spotNodes" . | fromYaml }}
              - {key: {{ $label }}, operator: NotIn, values: [{{ quote $value }}]}
              {{- end }}
  {{- include "job.podSpec" . | nindent 2 }}
  {{- include "job.place" (list .platform.rendezvousNodeSelector .platform.rendezvousTolerations) | nindent 2 }}
{{- end }}

{{/* What both containers share. */}}
{{- define "job.container" }}
{{- $env := dict }}
{{- range $name, $value := dict "GENK8S_BUCKET" .platform.bucket "AWS_DEFAULT_REGION" .platform.region }}
  {{- if $value }}
    {{- $_ := set $env $name $value }}
  {{- end }}
{{- end }}
{{- range $name, $value := .env }}
  {{- $_ := set $env $name $value }}
{{- end -}}
image: {{ quote .image }}
command: [python]
env:
  {{- if not (hasKey $env "GENK8S_ADDRESS") }}
  - name: GENK8S_ADDRESS
    valueFrom: {fieldRef: {fieldPath: status.podIP}}
  {{- end }}
  {{- if not (hasKey $env "GENK8S_NODE") }}
  - name: GENK8S_NODE
    valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  {{- end }}
  {{- if not (hasKey $env "GENK8S_CORES") }}
  - name: GENK8S_CORES
    valueFrom: {resourceFieldRef: {resource: requests.cpu}}
  {{- end }}
  {{- if not (hasKey $env "GENK8S_DISK") }}
  - name: GENK8S_DISK
    valueFrom: {resourceFieldRef: {resource: requests.ephemeral-storage}}
  {{- end }}
  {{- range $name, $value := $env }}
  - {name: {{ quote $name }}, value: {{ include "job.literal" $value }}}
  {{- end }}
{{- with prepend .secrets .platform.secret | compact | uniq }}
envFrom:
  {{- range . }}
  - secretRef: {name: {{ quote . }}}
  - {secretRef: {name: {{ quote . }}}, prefix: GENK8S_SECRET_}
  {{- end }}
{{- end }}
volumeMounts:
  - {name: shared-memory, mountPath: /dev/shm}
  - {name: scratch, mountPath: /tmp}
  {{- range $volume := .volumes }}
  {{- range $number, $claim := include "job.claims" $ | fromJsonArray }}
  {{- if eq $claim $volume.claim }}
  - {name: claim-{{ $number }}, mountPath: {{ quote $volume.path }}, readOnly: {{ $volume.readOnly | default false }}}
  {{- end }}
  {{- end }}
  {{- end }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The kubelet cannot mount one claim as two volumes. */}}
{{- define "job.claims" }}
  {{- $claims := list }}
  {{- range .volumes }}
    {{- $claims = append $claims .claim }}
  {{- end }}
  {{- uniq $claims | toJson }}
{{- end }}

{{/* What both pods share. It meets the `restricted` Pod Security level. */}}
{{- define "job.podSpec" -}}
volumes:
  - {name: shared-memory, emptyDir: {medium: Memory}}
  - {name: scratch, emptyDir: {}}
  {{- range $number, $claim := include "job.claims" . | fromJsonArray }}
  - {name: claim-{{ $number }}, persistentVolumeClaim: {claimName: {{ quote $claim }}}}
  {{- end }}
{{- with .serviceAccount }}
serviceAccountName: {{ quote . }}
{{- end }}
automountServiceAccountToken: false
enableServiceLinks: false
shareProcessNamespace: true
{{- with concat .platform.pullSecrets .pullSecrets | compact | uniq }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  {{- if not .platform.openshift }}
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  {{- end }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* Takes a node selector and tolerations. Kubernetes would leave a pod on a lost node for five minutes, so this shortens that. */}}
{{- define "job.place" -}}
tolerations:
  {{- range last . }}
  - {{ toJson . }}
  {{- end }}
  {{- range list "not-ready" "unreachable" }}
  - {key: node.kubernetes.io/{{ . }}, operator: Exists, effect: NoExecute, tolerationSeconds: 30}
  {{- end }}
{{- with first . }}
nodeSelector:
  {{- range $label, $value := . }}
  {{ quote $label }}: {{ include "job.text" $value | quote }}
  {{- end }}
{{- end }}
{{- end }}
