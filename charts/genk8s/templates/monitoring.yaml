{{- $monitoring := .Values.monitoring }}
{{- $operator := "monitoring.coreos.com/v1" }}
{{- define "genk8s.extraLabels" }}
{{- range $name, $value := . }}
{{ quote $name }}: {{ include "genk8s.text" $value | quote }}
{{- end }}
{{- end }}

{{- if $monitoring.dashboards.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-dashboards") | nindent 2 }}
    {{- include "genk8s.extraLabels" $monitoring.dashboards.labels | indent 4 }}
data:
  {{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
  genk8s-{{ base $path }}: {{ $.Files.Get $path | quote }}
  {{- end }}
{{- end }}

{{- if or (eq $monitoring.operator "always") (and (eq $monitoring.operator "auto") (.Capabilities.APIVersions.Has $operator)) }}
---
apiVersion: {{ $operator }}
kind: PodMonitor
metadata:
  {{- include "genk8s.metadata" (list . "genk8s") | nindent 2 }}
    {{- include "genk8s.extraLabels" $monitoring.labels | indent 4 }}
spec:
  selector:
    matchLabels: {genk8s.io/role: worker}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $monitoring.interval | quote }}
{{- if $monitoring.alerts.enabled }}
---
apiVersion: {{ $operator }}
kind: PrometheusRule
metadata:
  {{- include "genk8s.metadata" (list . "genk8s") | nindent 2 }}
    {{- include "genk8s.extraLabels" $monitoring.labels | indent 4 }}
spec:
  {{- $rules := .Files.Get "alerts/rules.yaml" | replace "run!=\"\"" (printf "namespace=%q" .Release.Namespace) | fromYaml }}
  {{- range (first $rules.groups).rules }}
    {{- $_ := set .annotations "runbook_url" (.annotations.runbook_url | replace "docs/monitoring.md" $monitoring.alerts.runbook) }}
  {{- end }}
  {{- toYaml $rules | nindent 2 }}
{{- end }}
{{- end }}
