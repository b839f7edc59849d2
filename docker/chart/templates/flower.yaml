{{- if .Values.flower.enabled }}
# It has no Service: reach it with `kubectl port-forward`.
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "inferenceflow.metadata" (list . "flower") | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "inferenceflow.selector" (list . "flower") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "inferenceflow.selector" (list . "flower") | nindent 8 }}
    spec:
      {{- include "inferenceflow.controlPod" . | nindent 6 }}
      containers:
        - name: flower
          args: [serve, flower, --listen, 0.0.0.0, --port, "5555"]
          {{- include "inferenceflow.controlImage" . | nindent 10 }}
          env:
            {{- range list "WORKER_REDIS_URL" "FLOWER_PASSWORD" }}
            - name: {{ . }}
              valueFrom:
                secretKeyRef: { name: {{ $.Values.secretName | quote }}, key: {{ . }} }
            {{- end }}
          ports:
            - { name: http, containerPort: 5555 }
          readinessProbe:
            httpGet: { path: /healthcheck, port: http }
{{- end }}
