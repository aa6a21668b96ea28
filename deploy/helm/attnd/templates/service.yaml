# The Service is headless. A sequence's KV cache is in one pod, so its calls must not be load-balanced.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "attnd.name" . }}
  labels: {{- include "attnd.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "attnd.selector" . | nindent 4 }}
  ports:
    # A service mesh would treat a port named "grpc" as plaintext, so this one is named "tls".
    - { name: tls, port: 7411, targetPort: tls }
    - { name: metrics, port: 7412, targetPort: metrics }
