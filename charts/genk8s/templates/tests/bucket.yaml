{{- if and .Values.image.registry (include "genk8s.bucket" .) -}}
# Does what every job must: pulls an image, gets its credentials, and writes to the bucket.
apiVersion: v1
kind: Pod
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-test") | nindent 2 }}
    sidecar.istio.io/inject: "false"
  annotations:
    helm.sh/hook: test
spec:
  restartPolicy: Never
  serviceAccountName: {{ .Values.serviceAccount.name | quote }}
  {{- include "genk8s.podSettings" . | nindent 2 }}
  containers:
    - name: test
      image: {{ include "genk8s.image" (list . .Values.test.family) | quote }}
      command: [python, -m, genk8s.submission.probe, {{ include "genk8s.bucket" . | replace "$" "$$" | quote }}]
      env:
        {{- range $name, $value := dict "NVIDIA_VISIBLE_DEVICES" "void" "AWS_ENDPOINT_URL_S3" (include "genk8s.endpoint" .) "AWS_DEFAULT_REGION" .Values.region }}
        {{- with $value }}
        - {name: {{ $name }}, value: {{ quote . }}}
        {{- end }}
        {{- end }}
      {{- with include "genk8s.secret" . }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      resources:
        requests: {cpu: 50m, memory: 128Mi}
      {{- include "genk8s.containerSettings" . | nindent 6 }}
{{- end }}
