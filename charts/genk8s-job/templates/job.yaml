{{- /* All objects are in one file because they share the job's id, which may be random. */}}
{{- include "job.checkSecrets" . }}
{{- if and .Values.checkSettings (not .Values.file) }}
  {{- include "job.checkSettings" . }}
{{- end }}
{{- $job := toJson .Values | fromJson }}
{{- include "job.complete" (list . $job) }}
{{- include "job.check" $job }}
{{- include "job.planSupervisor" $job }}
{{- include (print "job.kind." $job.kind) $job }}
{{- if gt $job.maxNodes 1 }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "job.metadata" (list $job "rendezvous") | nindent 2 }}
spec:
  backoffLimit: 1000
  suspend: {{ $job.isGated }}
  template:
    {{- include "job.rendezvousPod" $job | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "job.metadata" (list $job "rendezvous") | nindent 2 }}
spec:
  clusterIP: None
  selector:
    {{- include "job.labels" (list $job "rendezvous") | nindent 4 }}
  ports:
    - {name: rendezvous, port: 29400}
{{- end }}
{{- if $job.hasSupervisor }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "job.metadata" (list $job "supervisor") | nindent 2 }}
spec:
  backoffLimit: 1000
  template:
    {{- include "job.supervisorPod" $job | nindent 4 }}
{{- end }}
{{- if $job.platform.networkPolicy }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "job.metadata" (list $job "worker") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {genk8s.io/job: {{ quote $job.name }}}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {genk8s.io/job: {{ quote $job.name }}}
    {{- if $job.metricsPort }}
    - ports: [{port: metrics, protocol: TCP}]
    {{- end }}
{{- end }}
