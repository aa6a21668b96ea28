{{- $gpu := .Values.gpu.resource }}
{{- $isIntegrated := .Values.gpu.integrated }}
{{- if not (kindIs "bool" $isIntegrated) }}{{ $isIntegrated = hasPrefix "gpu.intel.com/" $gpu }}{{ end }}
{{- $cacheGiB := add .Values.hostCacheGiB (ternary .Values.cacheGiB 0 (or (empty $gpu) $isIntegrated)) }}
{{- /* Calls take 2.5 times queueGiB, and metadata takes 1/64 of the larger cache. Both round up. */}}
{{- $callsGiB := div (add (mul 5 .Values.queueGiB) 1) 2 }}
{{- $metadataGiB := div (add (max .Values.cacheGiB .Values.hostCacheGiB) 63) 64 }}
{{- $memoryGiB := add $cacheGiB $callsGiB $metadataGiB .Values.overheadGiB }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "attnd.name" . }}
  labels: {{- include "attnd.labels" . | nindent 4 }}
spec:
  serviceName: {{ include "attnd.name" . }}
  replicas: {{ .Values.replicas }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "attnd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "attnd.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add .Values.shutdownSeconds 5 }}
      {{- with .Values.gpu.runtimeClassName }}
      runtimeClassName: {{ . }}
      {{- end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        supplementalGroups: {{ toJson .Values.gpu.groups }}
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: attnd
          image: "{{ required "set image.repository to where you pushed the image" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [attnd]
          args:
            - --listen=0.0.0.0:7411
            - --metrics_listen=0.0.0.0:7412
            # The kubelet's gRPC probes do not use TLS, so they need a separate port.
            - --health_listen=0.0.0.0:7413
            - --tls_cert=/secrets/server/tls.crt
            - --tls_key=/secrets/server/tls.key
            - --tokens=/secrets/server/tokens
            {{- if .Values.tls.clientCaSecret }}
            - --tls_client_ca=/secrets/server/client-ca.crt
            {{- end }}
            - --backend={{ ternary "cpu" "vulkan" (empty $gpu) }}
            - --threads={{ .Values.cpus }}
            - --cache_size={{ .Values.cacheGiB }}GiB
            - --host_cache_size={{ with int .Values.hostCacheGiB }}{{ . }}GiB{{ else }}off{{ end }}
            - --queue_size={{ .Values.queueGiB }}GiB
            - --shutdown_timeout={{ .Values.shutdownSeconds }}s
            - --log_format=json
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env: {{ toJson .Values.extraEnv }}
          ports:
            - { name: tls, containerPort: 7411 }
            - { name: metrics, containerPort: 7412 }
            - { name: health, containerPort: 7413 }
          # A GPU driver may take minutes to compile the first shaders.
          startupProbe: { grpc: { port: 7413 }, periodSeconds: 2, timeoutSeconds: 2, failureThreshold: 150 }
          readinessProbe: { grpc: { port: 7413 }, periodSeconds: 5, timeoutSeconds: 3, failureThreshold: 2 }
          # This probe tolerates a minute of failures, because a restart empties the cache. After
          # device loss, the server exits by itself.
          livenessProbe: { grpc: { port: 7413 }, periodSeconds: 10, timeoutSeconds: 5, failureThreshold: 6 }
          # Resource requests default to these limits.
          resources:
            limits:
              cpu: {{ .Values.cpus }}
              memory: {{ $memoryGiB }}Gi
              {{- with $gpu }}
              {{ . }}: 1
              {{- end }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: secrets, mountPath: /secrets/server, readOnly: true }
            - { name: shaders, mountPath: /var/cache/attnd }
      volumes:
        - name: shaders
          emptyDir: {}
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: {{ include "attnd.tlsSecret" . }}
                  items: [{ key: tls.crt, path: tls.crt }, { key: tls.key, path: tls.key }]
              - secret:
                  name: {{ include "attnd.tokensSecret" . }}
                  items: [{ key: tokens, path: tokens }]
              {{- with .Values.tls.clientCaSecret }}
              - secret:
                  name: {{ . }}
                  items: [{ key: ca.crt, path: client-ca.crt }]
              {{- end }}
