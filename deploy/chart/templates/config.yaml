# A Secret, since the addresses in it may be private, and clm may write every ConfigMap here.
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "clm.name" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "clm.labels" . | nindent 4 }}
data:
  {{- with .Values.registry.file }}
  clusters.yaml: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.policy }}
  policy.yaml: {{ b64enc . | quote }}
  {{- end }}
  {{- with .Values.knownHosts }}
  known_hosts: {{ b64enc . | quote }}
  {{- end }}
