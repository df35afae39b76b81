{{- if .Values.serviceAccount.create -}}
# A job's workers and rendezvous never call the Kubernetes API, so no role is bound to this account.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "genk8s.metadata" (list . .Values.serviceAccount.name) | nindent 2 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- range $name, $value := . }}
    {{ quote $name }}: {{ include "genk8s.text" $value | quote }}
    {{- end }}
  {{- end }}
automountServiceAccountToken: false
{{- end }}
