{{- if .Values.networkPolicy.enabled -}}
# This denies all traffic to rendezvous pods. A policy cannot select "the same job", so each job adds its own
# policy that admits its pods.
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
