{{- if eq .Cluster.ConfigItems.clm_agent "true" }}
{{- $image := .Cluster.ConfigItems.clm_agent_image }}
{{- /* The version is what follows the last colon: a tag, or the start of a digest. */}}
{{- $version := "" }}
{{- range split $image ":" }}{{ $version = . }}{{ end }}
{{- if or (eq $version $image) (ne (len (split $version "/")) 1) }}
  {{- template "clm_agent_image needs a tag or a digest" }}
{{- end }}
{{- if gt (len $version) 63 }}{{ $version = slice $version 0 12 }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: clm-agent-replace
  namespace: kube-system
  labels: {clm/add-on: clm-agent}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: clm-agent-guard
  namespace: kube-system
  labels: {clm/add-on: clm-agent}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-agent
  labels: {clm/add-on: clm-agent}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # To wait for the volumes of evicted pods to detach.
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  # To learn how many pods a workload should have, and how many it can spare.
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clm-agent
  labels: {clm/add-on: clm-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clm-agent}
subjects:
  - {kind: ServiceAccount, name: clm-agent-replace, namespace: kube-system}
  - {kind: ServiceAccount, name: clm-agent-guard, namespace: kube-system}
---
# What only a roll needs. The guard's token is on every node, so it gets none of this, and starts no replacement first.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-agent-replace
  labels: {clm/add-on: clm-agent}
rules:
  # To tell whether a pod's data is on the machine that is about to end.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  # For drain_surge: to take a pod from its ReplicaSet by a label, and to give it back.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  # To check that nothing else selects the pod by that label.
  - {apiGroups: [""], resources: [services], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clm-agent-replace
  labels: {clm/add-on: clm-agent}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clm-agent-replace}
subjects:
  - {kind: ServiceAccount, name: clm-agent-replace, namespace: kube-system}
---
# Deletes pods that a budget holds: with drain_force, and those that are not Ready on a new node that failed its proof.
# It is not bound, since it can delete any pod. To bind it:
#   kubectl create clusterrolebinding clm-agent-force --clusterrole clm-agent-force \
#     --serviceaccount kube-system:clm-agent-replace
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-agent-force
  labels: {clm/add-on: clm-agent}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
# Every node holds a token of the guard, and RBAC cannot say "only your own Node". This policy can, from Kubernetes
# 1.30 on. It does not narrow evictions, since an Eviction does not name the pod's node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: clm-agent-guard
  labels: {clm/add-on: clm-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [UPDATE]}
  matchConditions:
    - name: is-guard
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:clm-agent-guard'
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.?extra[?'authentication.kubernetes.io/node-name'].orValue([])
      message: clm-agent-guard may change only the Node that its token is bound to
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: clm-agent-guard
  labels: {clm/add-on: clm-agent}
spec:
  policyName: clm-agent-guard
  validationActions: [Deny]
---
# Whoever may patch a pod may change its image, and RBAC cannot say "only its metadata".
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: clm-agent-replace
  labels: {clm/add-on: clm-agent}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
  matchConditions:
    - name: is-replace
      expression: request.userInfo.username == 'system:serviceaccount:kube-system:clm-agent-replace'
  validations:
    - expression: object.spec == oldObject.spec
      message: clm-agent-replace may not change a pod's spec
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: clm-agent-replace
  labels: {clm/add-on: clm-agent}
spec:
  policyName: clm-agent-replace
  validationActions: [Deny]
---
# Drains and terminates the nodes that the controller grants it, for the strategy `clc`.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: clm-agent-replace
  namespace: kube-system
  labels: {clm/add-on: clm-agent, application: clm-agent, component: replace}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {application: clm-agent, component: replace}
  template:
    metadata:
      labels: {application: clm-agent, component: replace, version: "{{ $version }}"}
    spec:
      serviceAccountName: clm-agent-replace
      priorityClassName: system-cluster-critical
      nodeSelector: {kubernetes.io/os: linux}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: replace
          image: "{{ $image }}"
          command: [clm-agent]
          args: [replace]
          env:
            - {name: AWS_REGION, value: "{{ .Cluster.Region }}"}
          resources:
            requests: {cpu: 10m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
# Drains its own node on a Spot interruption notice or a termination hook.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: clm-agent-guard
  namespace: kube-system
  labels: {clm/add-on: clm-agent, application: clm-agent, component: guard}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  selector:
    matchLabels: {application: clm-agent, component: guard}
  template:
    metadata:
      labels: {application: clm-agent, component: guard, version: "{{ $version }}"}
    spec:
      serviceAccountName: clm-agent-guard
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      # With a hop limit of 1, the metadata service answers only the host's network.
      hostNetwork: true
      dnsPolicy: Default
      tolerations:
        - operator: Exists
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: guard
          image: "{{ $image }}"
          command: [clm-agent]
          args: [guard, "--metadata-endpoint=http://169.254.169.254"]
          env:
            - {name: AWS_REGION, value: "{{ .Cluster.Region }}"}
            - name: NODE_NAME
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
{{- end }}
