{{- $subjects := list }}
{{- range $kind, $names := dict "User" .Values.researchers.users "Group" .Values.researchers.groups }}
  {{- range $names }}
    {{- $subjects = append $subjects (dict "apiGroup" "rbac.authorization.k8s.io" "kind" $kind "name" .) }}
  {{- end }}
{{- end }}
{{- range .Values.researchers.serviceAccounts }}
  {{- $subjects = append $subjects (dict "kind" "ServiceAccount" "name" . "namespace" $.Release.Namespace) }}
{{- end }}
{{- if $subjects -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "genk8s.metadata" (list . "genk8s-researcher") | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: genk8s-researcher}
subjects:
  {{- toYaml $subjects | nindent 2 }}
{{- if .Values.researchers.readNodes }}
{{- $name := printf "genk8s-nodes-%s" .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "genk8s.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "genk8s.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  {{- toYaml $subjects | nindent 2 }}
{{- $name = printf "genk8s-queues-%s" .Release.Namespace }}
---
# `submit` checks a job against its queue's quota, and a supervisor adds the flavors' tolerations to a TrainJob's own.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels:
    {{- include "genk8s.labels" . | nindent 4 }}
rules:
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues, resourceflavors]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels:
    {{- include "genk8s.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  {{- toYaml $subjects | nindent 2 }}
  {{- if .Values.supervisor.enabled }}
  - {kind: ServiceAccount, name: genk8s-supervisor, namespace: {{ quote .Release.Namespace }}}
  {{- end }}
{{- end }}
{{- end }}
