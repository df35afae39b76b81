{{/* Which jobs get a supervisor, and its pod, the same as cli/genk8s/submission/supervision.py decides. */}}

{{/* Sets .isGated, .patience and .hasSupervisor in the completed job. */}}
{{- define "job.planSupervisor" }}
  {{- $hasAccount := not (empty .platform.supervisorAccount) }}
  {{- $isQueued := not (empty .queue) }}
  {{- $_ := set . "isGated" (or (not (empty .after)) (and $isQueued $hasAccount (eq .kind "trainjob"))) }}
  {{- $patience := kindIs "invalid" .patience | ternary (and (gt .gpus 0) $hasAccount | ternary 1800 0) .patience }}
  {{- $_ = set . "patience" (and (gt .minNodes 1) (not $isQueued) | ternary $patience 0 | int) }}
  {{- $_ = set . "hasSupervisor" (or .isGated (gt .patience 0) (and $isQueued $hasAccount (lt .minNodes .maxNodes))) }}
  {{- if and .hasSupervisor (not $hasAccount) }}
    {{- fail "after and patience need the platform's supervisor account. Upgrade charts/genk8s, or set platform.supervisorAccount." }}
  {{- end }}
  {{- range .after }}
    {{- if eq (splitList "/" . | first) $.name }}
      {{- fail (printf "%s cannot wait for itself. Correct after." $.name) }}
    {{- end }}
  {{- end }}
{{- end }}

{{/* It is placed as the rendezvous is. It has an API token, and so gets none of the job's Secrets and volumes. */}}
{{- define "job.supervisorPod" }}
  {{- $bare := deepCopy . }}
  {{- range $key, $value := dict "env" dict "volumes" list "secrets" list "serviceAccount" .platform.supervisorAccount }}
    {{- $_ := set $bare $key $value }}
  {{- end }}
  {{- $_ := set $bare.platform "secret" "" }}
  {{- $pod := include "job.rendezvousPod" $bare | fromYaml }}
  {{- $_ = set $pod.metadata.labels "genk8s.io/role" "supervisor" }}
  {{- $_ = set $pod.spec "automountServiceAccountToken" true }}
  {{- $container := unset (first $pod.spec.containers) "ports" }}
  {{- $_ = set $container "name" "supervisor" }}
  {{- $_ = set $container "args" (list "-m" "genk8s.operate.supervisor" .name "--job-id" .jobId "--patience" (toString .patience)) }}
  {{- include "job.toYaml" $pod }}
{{- end }}
