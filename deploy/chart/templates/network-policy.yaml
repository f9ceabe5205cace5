{{- if .Values.networkPolicy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "clm.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "clm.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "clm.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - {port: 9090, protocol: TCP}
      from:
        # A standby forwards requests to the leader.
        - podSelector:
            matchLabels:
              {{- include "clm.selector" . | nindent 14 }}
        {{- with .Values.networkPolicy.from }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
