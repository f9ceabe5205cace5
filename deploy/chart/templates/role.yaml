{{- if .Values.rbac.create }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ include "clm.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "clm.labels" . | nindent 4 }}
rules:
  # clm makes the Lease and the state's ConfigMaps itself, so that they outlast the release.
  # RBAC cannot limit create to a name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "clm.name" . }}]
    verbs: [get, update]
  # Each cluster has a ConfigMap of its own, so their names are not known beforehand.
  - {apiGroups: [""], resources: [configmaps], verbs: [get, list, create, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ include "clm.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "clm.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "clm.name" . }}}
subjects:
  - kind: ServiceAccount
    name: {{ include "clm.serviceAccount" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
