apiVersion: v1
kind: ConfigMap
metadata:
  name: settings
  namespace: default
data:
  release: "{{ .Cluster.ConfigItems.release }}"
