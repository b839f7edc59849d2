{{- range include "inferenceflow.workers" . | fromJsonArray }}
{{- $component := list $ (printf "worker-%s" .name) }}
{{- $args := list "worker" "--model" .model "--name" .name }}
{{- $args = concat $args (list "--replicas" (max 1 .replicas | toString) "--drain-seconds" (toJson .drainSeconds)) }}
{{- $engineArgs := toStrings .engineArgs }}
{{- $resources := .resources }}
{{- if .gpus }}
  {{- $resources = merge (dict "limits" (dict "nvidia.com/gpu" .gpus)) .resources }}
{{- end }}
{{- if and (gt (int .gpus) 1) (not (regexMatch "parallel.size|(^| )-[tpd]p" (join " " $engineArgs))) }}
  {{- $engineArgs = append $engineArgs (printf "--tensor-parallel-size=%d" (int .gpus)) }}
{{- end }}
{{- $args = concat $args (toStrings .args) (empty $engineArgs | ternary list (prepend $engineArgs "--")) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "inferenceflow.metadata" $component | nindent 2 }}
spec:
  {{- if not $.Values.keda.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  strategy:
    rollingUpdate: { maxSurge: 0, maxUnavailable: 1 } # A further pod would find no free name.
  selector:
    matchLabels:
      {{- include "inferenceflow.selector" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "inferenceflow.selector" $component | nindent 8 }}
    spec:
      {{- include "inferenceflow.pod" $ | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .drainSeconds 10 }}
      nodeSelector: {{ toJson .nodeSelector }}
      tolerations: {{ toJson .tolerations }}
      containers:
        - name: worker
          image: {{ $.Values.images.worker | quote }}
          args: {{ toJson $args }}
          env:
            - name: WORKER_REDIS_URL
              valueFrom:
                secretKeyRef: { name: {{ $.Values.secretName | quote }}, key: {{ .redisUrlKey | quote }} }
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: {{ $.Values.secretName | quote }}, key: HF_TOKEN, optional: true }
            - { name: LOG_FORMAT, value: {{ $.Values.settings.LOG_FORMAT | default "json" | quote }} }
          resources: {{ toJson $resources }}
          volumeMounts:
            - { name: shm, mountPath: /dev/shm } # vLLM's processes share tensors there.
            - { name: cache, mountPath: /root/.cache }
      volumes:
        - name: shm
          emptyDir: { medium: Memory }
        - name: cache
          {{- if .cacheClaim }}
          persistentVolumeClaim: { claimName: {{ .cacheClaim | quote }} }
          {{- else }}
          emptyDir: {}
          {{- end }}
{{- end }}
