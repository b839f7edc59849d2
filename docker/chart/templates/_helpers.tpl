{{/* Each of these takes a list: the chart's root, and a component's name. */}}

{{- define "inferenceflow.name" -}}
{{ printf "%s-%s" (first .).Release.Name (last .) }}
{{- end }}

{{- define "inferenceflow.selector" -}}
app.kubernetes.io/name: inferenceflow
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{- define "inferenceflow.metadata" -}}
name: {{ include "inferenceflow.name" . | quote }}
labels:
  {{- include "inferenceflow.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* These take the chart's root. */}}

{{- define "inferenceflow.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false # Their variables, such as VLLM_PORT, would be taken for settings.
shareProcessNamespace: true # The pod's first process then reaps orphans.
imagePullSecrets: {{ toJson .Values.images.pullSecrets }}
{{- end }}

{{- define "inferenceflow.controlPod" -}}
{{ include "inferenceflow.pod" . }}
securityContext:
  runAsNonRoot: true
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
nodeSelector: {{ toJson .Values.controlPlane.nodeSelector }}
tolerations: {{ toJson .Values.controlPlane.tolerations }}
{{- end }}

{{- define "inferenceflow.controlImage" -}}
image: {{ .Values.images.control | quote }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "inferenceflow.settings" -}}
{{- $settings := deepCopy .Values.settings }}
{{- with .Values.storage.bucket }}{{ $_ := set $settings "STORAGE_ROOT" . }}{{ end }}
{{- if .Values.keda.enabled }}{{ $_ := set $settings "AUTOSCALE_ENABLED" true }}{{ end -}}
envFrom:
  - secretRef: { name: {{ .Values.secretName | quote }} }
env:
  {{- range $name, $value := $settings }}
  - name: {{ $name | quote }}
    {{- /* toJson, or a large number would be written with an exponent. */}}
    value: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
{{- end }}

{{/* The entries of `workers`, each with the defaults, as JSON. */}}
{{- define "inferenceflow.workers" -}}
{{- $workers := list }}
{{- range .Values.workers }}
  {{- $worker := deepCopy $.Values.workerDefaults }}
  {{- range $key, $value := . }}
    {{- if not (or (hasKey $worker $key) (has $key (list "name" "model"))) }}
      {{- fail (printf "workers: %q is not a key of workerDefaults" $key) }}
    {{- end }}
    {{- $_ := set $worker $key $value }}
  {{- end }}
  {{- if not (and .model (regexMatch "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$" (.name | default ""))) }}
    {{- fail "workers: each needs a model, and a name of lower-case letters, digits and dashes" }}
  {{- end }}
  {{- range $workers }}
    {{- if or (eq .name $worker.name) (and $.Values.keda.enabled (eq .model $worker.model)) }}
      {{- fail "workers: each needs a name of its own, and with KEDA a model of its own" }}
    {{- end }}
  {{- end }}
  {{- $workers = append $workers $worker }}
{{- end }}
{{- toJson $workers }}
{{- end }}
