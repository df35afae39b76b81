{{- if .Values.supervisor.enabled -}}
# Whoever can submit a job can run a pod as this account, so it may do nothing that a researcher may not.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-supervisor") | nindent 2 }}
automountServiceAccountToken: false
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-supervisor") | nindent 2 }}
rules:
  {{- range $group, $resource := dict "batch" "jobs" "kubeflow.org" "pytorchjobs" "trainer.kubeflow.org" "trainjobs" }}
  - {apiGroups: [{{ $group }}], resources: [{{ $resource }}], verbs: [list, patch]}
  {{- end }}
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainingruntimes], verbs: [get]}
  - {apiGroups: [kueue.x-k8s.io], resources: [localqueues], verbs: [get]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-supervisor") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: genk8s-supervisor}
subjects:
  - {kind: ServiceAccount, name: genk8s-supervisor, namespace: {{ quote .Release.Namespace }}}
{{- end }}
