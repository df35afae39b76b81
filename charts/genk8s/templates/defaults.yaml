{{- $selectors := dict "jobs" dict "rendezvous" dict }}
{{- range $part, $selector := $selectors }}
  {{- range $label, $value := (get $.Values $part).nodeSelector }}
    {{- $_ := set $selector $label (include "genk8s.text" $value) }}
  {{- end }}
{{- end }}
{{- $rdma := dict }}
{{- range $name, $amount := .Values.jobs.rdma.resources }}
  {{- $_ := set $rdma $name (include "genk8s.text" $amount) }}
{{- end -}}
# Read by `genk8s submit` and by the job chart.
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-defaults") | nindent 2 }}
data:
  formatVersion: "1"
  bucket: {{ include "genk8s.bucket" . | quote }}
  endpoint: {{ include "genk8s.endpoint" . | quote }}
  region: {{ .Values.region | quote }}
  imageRegistry: {{ .Values.image.registry | quote }}
  imageTag: {{ include "genk8s.tag" . | quote }}
  pullSecrets: {{ toJson .Values.image.pullSecrets | quote }}
  secret: {{ include "genk8s.secret" . | quote }}
  serviceAccount: {{ .Values.serviceAccount.name | quote }}
  supervisorAccount: {{ .Values.supervisor.enabled | ternary "genk8s-supervisor" "" | quote }}
  kind: {{ .Values.jobs.kind | quote }}
  queue: {{ .Values.jobs.queue | quote }}
  nodeSelector: {{ toJson $selectors.jobs | quote }}
  tolerations: {{ toJson .Values.jobs.tolerations | quote }}
  autoscaling: {{ .Values.jobs.autoscaling | quote }}
  scrapeAnnotations: {{ .Values.jobs.scrapeAnnotations | quote }}
  requestDisk: {{ .Values.jobs.requestDisk | quote }}
  rdmaResources: {{ toJson $rdma | quote }}
  rdmaIpcLock: {{ .Values.jobs.rdma.ipcLock | quote }}
  openshift: {{ .Values.openshift | quote }}
  rendezvousNodeSelector: {{ toJson $selectors.rendezvous | quote }}
  rendezvousTolerations: {{ toJson .Values.rendezvous.tolerations | quote }}
  networkPolicy: {{ .Values.networkPolicy.enabled | quote }}
