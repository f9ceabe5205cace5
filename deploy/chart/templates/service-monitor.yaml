{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "clm.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "clm.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "clm.selector" . | nindent 6 }}
  endpoints:
    - port: http
      scheme: {{ include "clm.scheme" . }}
      {{- with .Values.serviceMonitor.tlsConfig }}
      tlsConfig:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      interval: {{ .Values.serviceMonitor.interval }}
      # The labels pod and cluster name what clm works on, and not where it runs.
      honorLabels: true
{{- end }}
