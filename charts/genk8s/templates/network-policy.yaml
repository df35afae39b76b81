{{- if .Values.networkPolicy.enabled -}}
# Closes every rendezvous. A policy cannot say "the same job", so each job brings one that lets its own pods in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-rendezvous") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      genk8s.io/role: rendezvous
  policyTypes: [Ingress]
{{- end }}
