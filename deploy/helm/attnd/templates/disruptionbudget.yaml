apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "attnd.name" . }}
  labels: {{- include "attnd.labels" . | nindent 4 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels: {{- include "attnd.selector" . | nindent 6 }}
