apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-researcher") | nindent 2 }}
rules:
  # These are the objects that a job consists of.
  {{- range $group, $resources := dict "" (list "services") "batch" (list "jobs") "kubeflow.org" (list "pytorchjobs") "trainer.kubeflow.org" (list "trainjobs" "trainingruntimes") "networking.k8s.io" (list "networkpolicies") }}
  - apiGroups: [{{ quote $group }}]
    resources: {{ toJson $resources }}
    verbs: [get, list, watch, create, patch, delete]
  {{- end }}
  # `status` and `logs` read these to show a job's progress and why it waits.
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # `cancel` removes a pod that is stuck on a dead node, and `drill` deletes one on purpose.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  - apiGroups: [kueue.x-k8s.io]
    resources: [localqueues]
    verbs: [get]
  # Kueue owns `suspend`, so a queued job is suspended through its Workload.
  - apiGroups: [kueue.x-k8s.io]
    resources: [workloads]
    verbs: [list, patch]
  # `submit` reads these to check a job before it creates anything.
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
  # Helm keeps its release records in ConfigMaps here. Its default, Secrets, would need access to every Secret.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, create, update, delete]
  {{- end }}
