{{- $image := .NodePool.ConfigItems.node_image -}}
apiVersion: karpenter.sh/v1
kind: NodePool
metadata:
  name: burst
  annotations: {karpenter.sh/nodepool-hash: new, karpenter.sh/nodepool-hash-version: v4}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: burst}
      requirements: []
status:
  conditions:
    - {type: Ready, status: "True", reason: Ready, message: "", lastTransitionTime: "2027-03-01T00:00:00Z"}
---
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: burst}
spec:
  amiSelectorTerms: [{alias: al2023@latest}]
  userData: wrapped
  tags: {team: shop}
  role: node
  subnetSelectorTerms: [{id: subnet-1}]
  securityGroupSelectorTerms: [{id: sg-1}]
status:
  amis: [{id: "{{ $image }}", requirements: []}]
  conditions:
    - type: Ready
      status: "{{ if eq $image "none" }}False{{ else }}True{{ end }}"
      reason: UnhealthyDependents
      message: no AMI
      lastTransitionTime: "2027-03-01T00:00:00Z"
---
apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: other}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: burst}
      requirements: []
