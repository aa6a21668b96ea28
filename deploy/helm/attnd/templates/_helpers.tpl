{{/* The name has at most 52 characters, because a StatefulSet appends 11 to form a 63-character label. */}}
{{- define "attnd.name" -}}
{{- ternary .Release.Name (printf "%s-attnd" .Release.Name) (contains "attnd" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "attnd.domain" -}}
{{ include "attnd.name" . }}.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "attnd.tlsSecret" -}}
{{ .Values.tls.existingSecret | default (printf "%s-tls" (include "attnd.name" .)) }}
{{- end }}

{{- define "attnd.tokensSecret" -}}
{{ .Values.tokens.existingSecret | default (printf "%s-tokens" (include "attnd.name" .)) }}
{{- end }}

{{- define "attnd.selector" -}}
app.kubernetes.io/name: attnd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "attnd.labels" -}}
{{ include "attnd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
