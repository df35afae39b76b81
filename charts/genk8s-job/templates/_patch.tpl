{{/*
Changes the first map by the second, by the rules of cli/genk8s/submission/patch.py:
maps merge, lists of named items merge by name, null removes a key, and anything else replaces.
*/}}
{{- define "job.patch" }}
  {{- $base := first . }}
  {{- range $key, $change := last . }}
    {{- $present := get $base $key }}
    {{- if kindIs "invalid" $change }}
      {{- $_ := unset $base $key }}
    {{- else if and (kindIs "map" $present) (kindIs "map" $change) }}
      {{- include "job.patch" (list $present $change) }}
    {{- else if and (include "job.isNamedList" $present) (include "job.isNamedList" $change) }}
      {{- range $item := $change }}
        {{- $isNew := true }}
        {{- range $present }}
          {{- if eq .name $item.name }}
            {{- include "job.patch" (list . $item) }}
            {{- $isNew = false }}
          {{- end }}
        {{- end }}
        {{- if $isNew }}
          {{- $present = append $present $item }}
        {{- end }}
      {{- end }}
      {{- $_ := set $base $key $present }}
    {{- else }}
      {{- $_ := set $base $key $change }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "job.isNamedList" }}
  {{- $isNamed := and (kindIs "slice" .) . }}
  {{- range $isNamed | default list }}
    {{- $isNamed = and $isNamed (kindIs "map" .) (kindIs "string" .name) }}
  {{- end }}
  {{- if $isNamed }}true{{ end }}
{{- end }}
