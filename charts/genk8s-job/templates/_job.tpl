{{/* Helm would print a whole number from a million up as 1e+06. */}}
{{- define "job.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{/* toYaml fails on some control characters, and Helm deletes "<no value>" from its output. JSON can escape both. */}}
{{- define "job.toYaml" }}
  {{- $json := toJson . }}
  {{- $awkward := regexFindAll `[\x7f-\x9f\x{feff}\x{fffe}\x{ffff}]` $json -1 | uniq }}
  {{- range $awkward }}
    {{- $json = replace . (printf "%+q" . | trimAll `"`) $json }}
  {{- end }}
  {{- if or $awkward (regexMatch `no value|\\u202[89]` $json) }}{{ $json }}{{ else }}{{ toYaml . }}{{ end }}
{{- end }}

{{/* Sets .platform to the namespace's ConfigMap, overridden by the `platform` values. */}}
{{- define "job.readPlatform" }}
  {{- $published := (lookup "v1" "ConfigMap" .namespace "genk8s-defaults").data | default dict }}
  {{- $unset := dict "pullSecrets" list "nodeSelector" dict "tolerations" list "rendezvousNodeSelector" dict "rendezvousTolerations" list "rdmaResources" dict "rdmaIpcLock" true "requestDisk" true "openshift" false "networkPolicy" true "scrapeAnnotations" false }}
  {{- range $key, $value := $unset }}
    {{- if get $published $key }}
      {{- $_ := set $unset $key (mustFromJson (get $published $key)) }}
    {{- end }}
  {{- end }}
  {{- $platform := dict }}
  {{- range list $published $unset }}
    {{- range $key, $value := . }}
      {{- $_ := set $platform $key $value }}
    {{- end }}
  {{- end }}
  {{- range $key, $value := .platform }}
    {{- if or $value (kindIs "bool" $value) }}
      {{- $_ := set $platform $key $value }}
    {{- end }}
  {{- end }}
  {{- $_ := set . "platform" $platform }}
{{- end }}

{{/* Takes a copy of the values, and fills in all that they leave to the platform or to each other. */}}
{{- define "job.complete" }}
  {{- $root := first . }}
  {{- $job := last . }}
  {{- $_ := set $job "name" $root.Release.Name }}
  {{- $_ = set $job "namespace" $root.Release.Namespace }}
  {{- include "job.readPlatform" $job }}
  {{- $platform := $job.platform }}

  {{- $nodes := include "job.text" $job.nodes | splitList ":" }}
  {{- $_ = set $job "minNodes" (first $nodes | atoi) }}
  {{- $_ = set $job "maxNodes" (last $nodes | atoi) }}
  {{- $_ = set $job "gpus" (int $job.gpus) }}
  {{- $_ = set $job "procs" (int $job.procs | default (max $job.gpus 1)) }}
  {{- /* Of the three kinds Kueue admits only a Job below its full size, and by default no PyTorchJob at all. */}}
  {{- $_ = set $job "kind" (or $job.kind (and (or $job.queue $platform.queue) "job") $platform.kind "pytorchjob") }}
  {{- $_ = set $job "container" (eq $job.kind "trainjob" | ternary "node" "pytorch") }}
  {{- $_ = set $job "queue" (or $job.queue $platform.queue "") }}
  {{- $_ = set $job "serviceAccount" (or $job.serviceAccount $platform.serviceAccount "") }}

  {{- $_ = set $job "isScript" (hasSuffix ".py" (lower $job.file)) }}
  {{- if $job.isScript }}
    {{- $_ = set $job "family" (base $job.file) }}
  {{- else if and $job.file (hasKey ($root.Files.Get "families.yaml" | fromYaml) $job.family) }}
    {{- /* A file's family never has a built-in one's name, so `family` was left at its default. */}}
    {{- $_ = set $job "family" (splitList ":" $job.file | last | lower) }}
  {{- end }}

  {{- if not $job.image }}
    {{- $registry := required "There is no default image. Set `image`, or install charts/genk8s in the namespace." $platform.imageRegistry }}
    {{- $tag := include "job.text" ($platform.imageTag | default $root.Chart.AppVersion) }}
    {{- $_ = set $job "image" (printf "%s/genk8s-%s:%s" (trimSuffix "/" (toString $registry)) (empty $job.file | ternary $job.family "base") $tag) }}
  {{- end }}
  {{- if not $job.out }}
    {{- $bucket := required "There is no default bucket. Set `out`, or install charts/genk8s in the namespace." $platform.bucket }}
    {{- $_ = set $job "out" (printf "%s/runs/%s" (trimSuffix "/" (toString $bucket)) $job.name) }}
  {{- end }}
  {{- $_ = set $job "out" (regexReplaceAll "/{2,}" $job.out "/" | trimSuffix "/") }}
  {{- $_ = set $job "out" (regexReplaceAll "^s3:/" $job.out "s3://") }}

  {{- $_ = set $job "metricsPort" 9400 }}
  {{- range $job.overrides }}
    {{- if hasPrefix "metrics.port=" . }}
      {{- $_ = set $job "metricsPort" (trimPrefix "metrics.port=" . | atoi) }}
    {{- end }}
  {{- end }}

  {{- $_ = set $job "jobId" (include "job.text" $job.jobId) }}
  {{- $workload := get (dict "pytorchjob" (list "kubeflow.org/v1" "PyTorchJob") "job" (list "batch/v1" "Job") "trainjob" (list "trainer.kubeflow.org/v1alpha1" "TrainJob")) $job.kind }}
  {{- if and (not $job.jobId) $root.Release.IsUpgrade }}
    {{- $present := lookup (first $workload) (last $workload) $job.namespace $job.name }}
    {{- $_ = set $job "jobId" (dig "metadata" "annotations" "genk8s.io/job-id" "" $present) }}
  {{- end }}
  {{- $_ = set $job "jobId" ($job.jobId | default (uuidv4 | sha256sum | trunc 16)) }}
{{- end }}
