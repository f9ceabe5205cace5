cluster: {{ .Cluster.ID }}
pool: {{ .NodePool.Name }}
