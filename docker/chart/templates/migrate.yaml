{{- if not .Values.controlPlane.stopped }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "inferenceflow.metadata" (list . "migrate") | nindent 2 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec:
  backoffLimit: 2
  template:
    spec:
      {{- include "inferenceflow.controlPod" . | nindent 6 }}
      restartPolicy: Never
      containers:
        - name: migrate
          args: [migrate, --no-input]
          {{- include "inferenceflow.controlImage" . | nindent 10 }}
          {{- include "inferenceflow.settings" . | nindent 10 }}
{{- end }}
