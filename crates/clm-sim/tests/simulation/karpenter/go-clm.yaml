apiVersion: karpenter.sh/v1
kind: NodePool
metadata: {name: burst}
spec:
  template:
    spec:
      nodeClassRef: {group: karpenter.k8s.aws, kind: EC2NodeClass, name: burst}
      requirements: []
---
apiVersion: karpenter.k8s.aws/v1
kind: EC2NodeClass
metadata: {name: burst}
spec:
  amiFamily: Custom
  amiSelectorTerms: [{id: "{{ .NodePool.ConfigItems.node_image }}"}]
  userData: boot
  tags: {node.kubernetes.io/node-pool: burst}
  role: node
  subnetSelectorTerms: [{id: subnet-1}]
  securityGroupSelectorTerms: [{id: sg-1}]
