{{/* The checks that values.schema.json cannot express. */}}
{{- define "job.check" }}
  {{- $longest := eq .kind "trainjob" | ternary 46 52 }}
  {{- if or (not (regexMatch "^[a-z]([-a-z0-9]*[a-z0-9])?$" .name)) (gt (len .name) $longest) (hasSuffix "-rdzv" .name) }}
    {{- fail (printf "%q cannot name a job. Use up to %d lower-case letters, digits and '-', starting with a letter and not ending in -rdzv." .name $longest) }}
  {{- end }}
  {{- if or (gt .minNodes .maxNodes) (gt .maxNodes 1000) }}
    {{- fail (printf "nodes cannot be %v. Write N or MIN:MAX with 1 <= MIN <= MAX <= 1000." .nodes) }}
  {{- end }}
  {{- if and .gpus (gt .procs .gpus) }}
    {{- fail (printf "procs is more than the %d GPUs of a node. Leave it out." .gpus) }}
  {{- end }}
  {{- if and .args (not .isScript) }}
    {{- fail "args are for a script. Set file to one, or give a family's settings as overrides." }}
  {{- end }}
  {{- if and .code (not .file) }}
    {{- fail "code is for your own script or family. Set file to it, as `genk8s upload` prints." }}
  {{- end }}
  {{- if and .file (not .code) (not (isAbs .file)) }}
    {{- fail (printf "The pods do not have %s. Set code as `genk8s upload` prints it, or give a path in the image." .file) }}
  {{- end }}

  {{- $mounted := list "/dev/shm" "/tmp" }}
  {{- $lasts := hasPrefix "s3://" .out }}
  {{- range .volumes }}
    {{- if has .path $mounted }}
      {{- fail (printf "Something else is already mounted at %s. Give the volume another path." .path) }}
    {{- end }}
    {{- $mounted = append $mounted .path }}
    {{- $lasts = or $lasts (and (not .readOnly) (hasPrefix (print .path "/") (print (clean $.out) "/"))) }}
  {{- end }}
  {{- range dig "spec" "containers" list .podPatch }}
    {{- if not (or (eq .name "worker") .image) }}
      {{- fail (printf "Container %v in podPatch has no image. Ours is called worker." .name) }}
    {{- end }}
    {{- range eq .name "worker" | ternary .volumeMounts list }}
      {{- $lasts = or $lasts (and (not .readOnly) (hasPrefix (print .mountPath "/") (print (clean $.out) "/"))) }}
    {{- end }}
  {{- end }}
  {{- if not $lasts }}
    {{- fail (printf "A run at %s would be lost with its pod. Set out to an s3:// URL, or to a path on a writable volume." .out) }}
  {{- end }}
{{- end }}

{{/* Takes the root context. It follows genk8s_trainers/secrets.py, from which `make charts` writes secret-rules.yaml. */}}
{{- define "job.checkSecrets" }}
  {{- $rules := .Files.Get "secret-rules.yaml" | fromYaml }}
  {{- range $name, $value := .Values.env }}
    {{- include "job.checkVariable" (list $rules $name $value) }}
  {{- end }}
  {{- range .Values.overrides }}
    {{- include "job.checkValue" (list $rules (splitList "=" . | first) (splitList "=" . | rest | join "=")) }}
  {{- end }}
  {{- include "job.checkValue" (list $rules "args" (append .Values.args (join " " .Values.args))) }}
  {{- range list "out" "code" "requirements" }}
    {{- include "job.checkValue" (list $rules . (get $.Values .)) }}
  {{- end }}
  {{- include "job.checkValue" (list $rules "podPatch" .Values.podPatch) }}
{{- end }}

{{/* Takes the rules, a place, and the text, list or map that is there. */}}
{{- define "job.checkValue" }}
  {{- $rules := index . 0 }}
  {{- $place := index . 1 }}
  {{- $value := index . 2 }}
  {{- if kindIs "map" $value }}
    {{- if and (hasSuffix ".env" $place) $value.value }}
      {{- include "job.checkVariable" (list $rules (toString $value.name) $value.value) }}
    {{- end }}
    {{- range $key, $item := $value }}
      {{- include "job.checkValue" (list $rules (print $place "." $key) $item) }}
    {{- end }}
  {{- else if kindIs "slice" $value }}
    {{- range $value }}
      {{- include "job.checkValue" (list $rules $place .) }}
    {{- end }}
  {{- else if regexMatch $rules.shape (regexReplaceAll $rules.reference (toString $value) " ") }}
    {{- include "job.refuseSecret" $place }}
  {{- end }}
{{- end }}

{{/* Takes the rules, and an environment variable's name and value. */}}
{{- define "job.checkVariable" }}
  {{- $rules := index . 0 }}
  {{- $name := index . 1 }}
  {{- $value := include "job.text" (index . 2) }}
  {{- include "job.checkValue" (list $rules $name $value) }}
  {{- if not (regexMatch $rules.harmlessValue $value) }}
    {{- if and (regexMatch $rules.name $name) (not (regexMatch $rules.harmlessName $name)) (not (regexMatch $rules.reference $value)) }}
      {{- include "job.refuseSecret" $name }}
    {{- end }}
    {{- range regexMatch $rules.opaqueValue $value | ternary (regexFindAll $rules.run $value -1) list }}
      {{- if and (ne . (lower .)) (ne . (upper .)) (gt (mul 3 (len (regexReplaceAll $rules.word . ""))) (len .)) }}
        {{- include "job.refuseSecret" $name }}
      {{- end }}
    {{- end }}
  {{- end }}
{{- end }}

{{- define "job.refuseSecret" }}
  {{- fail (printf "The job would show %s to all who can read it. Put it in a Secret, and name that in secrets, as --secret does." .) }}
{{- end }}

{{/* Takes the root context. families.yaml is written by `make charts`. */}}
{{- define "job.checkSettings" }}
  {{- $families := .Files.Get "families.yaml" | fromYaml }}
  {{- $name := .Values.family }}
  {{- $family := get $families $name }}
  {{- if not $family }}
    {{- fail (printf "Unknown family %q. Choose from %s, or set checkSettings=false." $name (keys $families | sortAlpha | join ", ")) }}
  {{- end }}
  {{- if not (has .Values.preset (concat (list "" "main") $family.presets)) }}
    {{- fail (printf "Unknown %s preset %q. Choose from %s." $name .Values.preset (join ", " $family.presets)) }}
  {{- end }}
  {{- range .Values.overrides }}
    {{- $key := splitList "=" . | first }}
    {{- if not (has $key $family.keys) }}
      {{- fail (printf "Unknown key %q in overrides. `genk8s config %s --explain` lists the keys." $key $name) }}
    {{- end }}
  {{- end }}
{{- end }}
