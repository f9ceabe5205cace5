# README.md describes each item. boot_server and install_disk have no default.

# A change in one of these three reinstalls the machines.
flatcar_version: "4459.2.1"
kubernetes_version: "v1.34.3"
ssh_authorized_key: ""

# A drain has a Deployment's new pod Ready before it evicts the old one.
drain_surge: "true"

flannel: "true"
pod_cidr: "10.244.0.0/16"

read_only_rbac: "true"
read_only_group: "clm:read-only"
