{{- $given := .Values.credentials }}
{{- if ne (empty $given.accessKeyId) (empty $given.secretAccessKey) }}
  {{- fail "credentials.accessKeyId and credentials.secretAccessKey go together. Set both or neither." }}
{{- else if and $given.existingSecret $given.accessKeyId }}
  {{- fail "credentials.existingSecret and credentials.accessKeyId are alternatives. Unset one." }}
{{- else if and .Values.s3.enabled $given.accessKeyId (or (lt (len $given.accessKeyId) 3) (lt (len $given.secretAccessKey) 8)) }}
  {{- fail "With s3.enabled, credentials.accessKeyId needs 3 characters and secretAccessKey 8. Or unset both." }}
{{- end }}
{{- if and (include "genk8s.secret" .) (not $given.existingSecret) }}
{{- /* Keys made up for the chart's own S3 server must survive an upgrade. */}}
{{- $earlier := (lookup "v1" "Secret" .Release.Namespace "genk8s-credentials").data | default dict -}}
apiVersion: v1
kind: Secret
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-credentials") | nindent 2 }}
data:
  AWS_ACCESS_KEY_ID: {{ or (b64enc $given.accessKeyId) $earlier.AWS_ACCESS_KEY_ID (b64enc "genk8s") | quote }}
  AWS_SECRET_ACCESS_KEY: {{ or (b64enc $given.secretAccessKey) $earlier.AWS_SECRET_ACCESS_KEY (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
