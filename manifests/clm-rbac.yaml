# What clm may do inside a cluster that it manages. Its user there must be in the group `clm`.
# Each role stands alone: leave out the binding of one that you do not use.

# Drains, rolls and health checks.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-nodes
rules:
  - {nonResourceURLs: [/readyz], verbs: [get]}
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
  # To wait for the volumes of evicted pods to detach.
  - {apiGroups: [storage.k8s.io], resources: [volumeattachments], verbs: [list, watch]}
  - {apiGroups: [""], resources: [persistentvolumeclaims], verbs: [get]}
  # To tell whether a pod's data is on the machine that is about to end.
  - {apiGroups: [""], resources: [persistentvolumes], verbs: [get]}
  # To learn how many pods a workload should have, and how many it can spare.
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets], verbs: [get]}
  # To find clm-agent, under the strategy clc.
  - {apiGroups: [apps], resources: [deployments], verbs: [list]}
  # Only for provider external, whose machines no cloud controller looks after.
  - {apiGroups: [""], resources: [nodes], verbs: [delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clm-nodes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clm-nodes}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: clm}
---
# Starts a pod's replacement first: drain_surge, drain_surge_single_replicas and the annotation clm/surge-on-drain.
# Without it, pods are evicted as usual.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-surge
rules:
  # To take a pod from its ReplicaSet by a label, and to give it back.
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  # To check that nothing else selects the pod by that label.
  - {apiGroups: [""], resources: [services], verbs: [list]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clm-surge
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clm-surge}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: clm}
---
# Deletes pods that a budget holds: with drain_force, and those that are not Ready on a new node that failed its proof.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-force
rules:
  - {apiGroups: [""], resources: [pods], verbs: [delete]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clm-force
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clm-force}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: clm}
---
# Upgrades existing hosts in place. Its Pods can do anything on any host.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-hosts
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # To see that a kubelet is up.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clm-hosts
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clm-hosts}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: clm}
---
# `clm check`, and an update that changes the version of Kubernetes. It needs clm-nodes too.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-check
rules:
  - {nonResourceURLs: [/metrics], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps, secrets, services], verbs: [get]}
  - {apiGroups: [""], resources: [namespaces, resourcequotas], verbs: [list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [list]
  # Only in a dry run, to learn whether a workload's next pod would be admitted.
  - {apiGroups: [""], resources: [pods], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clm-check
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clm-check}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: clm}
---
# Stops the controllers that would make cloud resources again, and deletes the objects that ask for them.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-decommission
rules:
  - {apiGroups: [apps], resources: [deployments], verbs: [list, patch]}
  - {apiGroups: [apps], resources: [daemonsets], verbs: [list, delete]}
  - {apiGroups: [""], resources: [services], verbs: [list, delete]}
  - {apiGroups: [networking.k8s.io], resources: [ingresses], verbs: [list, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clm-decommission
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clm-decommission}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: clm}
---
# Applies a channel's manifests and deletions. It has the kinds of the shipped channels; add those of your own.
#
# Whoever may apply roles and bindings can grant itself anything, so this role is in effect an administrator's. The
# list of kinds catches a mistake in a channel. It does not hold back someone who can commit to one.
#
# Server-side apply needs `patch`, and `create` for a new object. A deletion by label needs `list`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: clm-apply
rules:
  - apiGroups: [""]
    resources: [namespaces, configmaps, secrets, serviceaccounts, services]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments, daemonsets, statefulsets]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, clusterroles]
    verbs: [get, list, create, patch, delete, escalate, bind]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [rolebindings, clusterrolebindings]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csidrivers]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [ingressclasses, networkpolicies]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources:
      - mutatingwebhookconfigurations
      - validatingwebhookconfigurations
      - validatingadmissionpolicies
      - validatingadmissionpolicybindings
    verbs: [get, list, create, patch, delete]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [karpenter.sh]
    resources: [nodepools]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [karpenter.k8s.aws]
    resources: [ec2nodeclasses]
    verbs: [get, list, create, patch, delete]
  # clm leaves the replicas of a workload that has one of these.
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list]
  # Karpenter makes these. clm only reads them, to tell which nodes are old.
  - apiGroups: [karpenter.sh]
    resources: [nodeclaims]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: clm-apply
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: clm-apply}
subjects:
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: clm}
