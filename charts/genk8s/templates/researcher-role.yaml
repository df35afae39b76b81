apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-researcher") | nindent 2 }}
rules:
  # What a job is made of.
  {{- range $group, $resources := dict "" (list "services") "batch" (list "jobs") "kubeflow.org" (list "pytorchjobs") "trainer.kubeflow.org" (list "trainjobs" "trainingruntimes") "networking.k8s.io" (list "networkpolicies") }}
  - apiGroups: [{{ quote $group }}]
    resources: {{ toJson $resources }}
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
  # How it fares, and why it waits.
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues]
    verbs: [get]
  # Kueue owns `suspend`, so a queued job is suspended through its Workload.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list, patch]
  # What `submit` checks first.
  - apiGroups: [""]
    resources: [namespaces, serviceaccounts, persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [genk8s-defaults]
    verbs: [get]
  {{- with include "genk8s.secret" . }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ quote . }}]
    verbs: [get]
  {{- end }}
  {{- if .Values.researchers.helm }}
  # Helm's records. Its default place for them would need access to every Secret.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
  {{- end }}
