{{- define "genk8s.labels" -}}
app.kubernetes.io/name: genk8s
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Takes the root context and a name. */}}
{{- define "genk8s.metadata" -}}
{{- $root := first . -}}
name: {{ last . | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "genk8s.labels" $root | nindent 2 }}
{{- end }}

{{/* Helm would print a whole number from a million up as 1e+06. */}}
{{- define "genk8s.text" -}}
{{ kindIs "string" . | ternary . (toJson .) }}
{{- end }}

{{- define "genk8s.bucket" -}}
{{ .Values.bucket | default (.Values.s3.enabled | ternary "s3://genk8s" "") }}
{{- end }}

{{- define "genk8s.endpoint" -}}
{{- if and .Values.s3.enabled .Values.endpoint }}
  {{- fail "s3.enabled and endpoint name two S3 servers. Unset one." }}
{{- end -}}
{{ .Values.s3.enabled | ternary (printf "http://genk8s-s3.%s.svc:9000" .Release.Namespace) .Values.endpoint }}
{{- end }}

{{- define "genk8s.tag" -}}
{{ include "genk8s.text" .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{/* Takes the root context and a family, or s3. */}}
{{- define "genk8s.image" -}}
{{ trimSuffix "/" (first .).Values.image.registry }}/genk8s-{{ last . }}:{{ include "genk8s.tag" (first .) }}
{{- end }}

{{/* The name of the credentials' Secret, or nothing if the pods use a cloud identity. */}}
{{- define "genk8s.secret" -}}
{{- with .Values.credentials -}}
{{ .existingSecret | default (or .accessKeyId $.Values.s3.enabled | empty | ternary "" "genk8s-credentials") }}
{{- end }}
{{- end }}

{{/* This template and the next together meet the `restricted` Pod Security level. */}}
{{- define "genk8s.podSettings" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  {{- if not .Values.openshift }}
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  {{- end }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "genk8s.containerSettings" -}}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}
