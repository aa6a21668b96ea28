{{- /* An existing Secret's data is reused, so that an upgrade keeps clients' CA and token valid. */}}
{{- if not .Values.tls.existingSecret }}
{{- $name := include "attnd.tlsSecret" . }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  name: {{ $name }}
  labels: {{- include "attnd.labels" . | nindent 4 }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $domain := include "attnd.domain" . }}
  {{- $fullDomain := printf "%s.%s" $domain .Values.clusterDomain }}
  {{- $names := list "localhost" (include "attnd.name" .) $domain $fullDomain (print "*." $domain) (print "*." $fullDomain) }}
  {{- $ca := genCA "attnd CA" 825 }}
  {{- $certificate := genSignedCert "attnd" (list "127.0.0.1") (concat $names .Values.tls.extraNames) 825 $ca }}
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
{{- if not .Values.tokens.existingSecret }}
{{- $name := include "attnd.tokensSecret" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "attnd.labels" . | nindent 4 }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $token := randAlphaNum 40 }}
  token: {{ b64enc $token }}
  tokens: {{ printf "default %s\n" $token | b64enc }}
  {{- end }}
{{- end }}
