# README.md describes each item.

# Versions. The last two belong to one minor version of Kubernetes, so change them with it.
kubernetes_version: "1.35"
al2023_release: v20260714
bottlerocket_release: v1.56.0-36151b8b
kube_proxy_version: v1.35.3-eksbuild.13
cluster_autoscaler_version: v1.35.2

# Network and access.
network_cidr: 10.0.0.0/16
zones: ""
nat_per_zone: "false"
api_allowed_cidrs: 0.0.0.0/0
admin_principals: ""
reader_principals: ""

# Pools. Set these on a pool, or on the cluster for all of its pools.
bootstrap: al2023
disk_size: "50"
on_demand_base: "1"
zone_number: ""
labels: ""
taints: ""

# A drain has a Deployment's new pod Ready before it evicts the old one.
drain_surge: "true"

# Add-ons.
cluster_autoscaler: "true"
ebs_csi: "true"
load_balancer_controller: "true"
metrics_server: "true"
network_policy: "true"
nvidia_device_plugin: "true"
reader_roles: "true"
log_shipping: "true"
log_retention_days: "30"
external_dns: "false"
dns_zone_ids: ""
clm_agent: "false"
clm_agent_image: ""
