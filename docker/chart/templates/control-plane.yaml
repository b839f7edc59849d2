{{- $plane := .Values.controlPlane }}
{{- $commands := dict
  "web" (list "serve" "web" "--listen" "0.0.0.0" "--port" "8000")
  "dispatcher" (list "dispatch")
  "control" (list "serve" "control")
  "beat" (list "serve" "beat")
}}
{{- if and .Values.keda.enabled .Values.workers }}
  {{- /* It launches nothing. It plans for the metric, and tells customers of each start. */}}
  {{- $args := list "autoscale" "--launcher=keda" (printf "--start-seconds=%d" (int .Values.keda.startSeconds)) }}
  {{- $most := 1 }}
  {{- range include "inferenceflow.workers" . | fromJsonArray }}
    {{- $args = append $args (printf "--model=%s" .model) }}
    {{- $most = max $most .replicas }}
  {{- end }}
  {{- $_ := set $commands "autoscale" (append $args (printf "--max-workers=%d" $most)) }}
{{- end }}
{{- range $name, $args := $commands }}
{{- $hasFiles := and (not $.Values.storage.bucket) (has $name (list "web" "control")) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "inferenceflow.metadata" (list $ $name) | nindent 2 }}
spec:
  replicas: {{ $plane.stopped | ternary 0 (dig $name 1 $plane.replicas) }}
  selector:
    matchLabels:
      {{- include "inferenceflow.selector" (list $ $name) | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "inferenceflow.selector" (list $ $name) | nindent 8 }}
    spec:
      {{- include "inferenceflow.controlPod" $ | nindent 6 }}
      terminationGracePeriodSeconds: 40 # The web server gives open calls 30.
      containers:
        - name: {{ $name }}
          args: {{ toJson $args }}
          {{- include "inferenceflow.controlImage" $ | nindent 10 }}
          {{- include "inferenceflow.settings" $ | nindent 10 }}
          resources: {{ dig $name dict $plane.resources | toJson }}
          {{- if eq $name "web" }}
          ports:
            - { name: http, containerPort: 8000 }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 12
          {{- end }}
          {{- if $hasFiles }}
          volumeMounts:
            - { name: files, mountPath: /var/lib/inferenceflow }
      volumes:
        - name: files
          persistentVolumeClaim:
            claimName: {{ required "storage needs a bucket or a claim" $.Values.storage.claim | quote }}
          {{- end }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "inferenceflow.metadata" (list . "web") | nindent 2 }}
spec:
  selector:
    {{- include "inferenceflow.selector" (list . "web") | nindent 4 }}
  ports:
    - { name: http, port: 8000, targetPort: http }
