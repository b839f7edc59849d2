{{- if .Values.keda.enabled }}
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  {{- include "inferenceflow.metadata" (list . "metrics") | nindent 2 }}
spec:
  secretTargetRef:
    - { parameter: token, name: {{ .Values.secretName | quote }}, key: METRICS_TOKEN }
{{- range include "inferenceflow.workers" . | fromJsonArray }}
{{- $component := list $ (printf "worker-%s" .name) }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  {{- include "inferenceflow.metadata" $component | nindent 2 }}
spec:
  scaleTargetRef:
    name: {{ include "inferenceflow.name" $component | quote }}
  minReplicaCount: {{ .minReplicas }}
  maxReplicaCount: {{ max 1 .replicas }}
  pollingInterval: 15
  # The metric itself stays up for a minute after the last request.
  cooldownPeriod: 15
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown: { stabilizationWindowSeconds: 60 }
  triggers:
    - type: metrics-api
      metricType: AverageValue # With a target of 1, the metric is the number of replicas.
      metadata:
        url: http://{{ include "inferenceflow.name" (list $ "web") }}.{{ $.Release.Namespace }}.svc:8000/metrics
        format: prometheus
        valueLocation: {{ printf "inferenceflow_desired_workers{model=%q}" .model | quote }}
        targetValue: "1"
        authMode: bearer
      authenticationRef:
        name: {{ include "inferenceflow.name" (list $ "metrics") | quote }}
{{- end }}
{{- end }}
