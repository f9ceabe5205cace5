# Between them, these clusters give each item of config-channels/bare-metal another value than its default.
# The addresses are for documentation, and nothing may contact them.
clusters:
  - id: defaults
    provider: external
    channel: main
    lifecycle_status: ready
    config_items:
      plugin: ipmi
      ipmi_machines: node-1 default 192.0.2.11
      boot_server: http://192.0.2.2
      install_disk: /dev/sda
    node_pools:
      - {name: default, profile: worker, min_size: 1, max_size: 1}
  - id: tuned
    provider: external
    channel: main
    lifecycle_status: ready
    config_items:
      plugin: ipmi
      ipmi_machines: |
        node-1 default 192.0.2.21
        node-2 storage 192.0.2.22:6230
      boot_server: http://192.0.2.3:8080
      install_disk: /dev/sda
      flatcar_version: 4459.2.2
      kubernetes_version: v1.34.4
      ssh_authorized_key: ssh-ed25519 AAAAexample "night" shift
      pod_cidr: 10.32.0.0/16
      read_only_group: "oidc:auditors"
    node_pools:
      - {name: default, profile: worker, min_size: 1, max_size: 1}
      - name: storage
        profile: worker
        min_size: 1
        max_size: 1
        config_items:
          install_disk: /dev/nvme0n1
          labels: dedicated=storage,rack=b
          taints: dedicated=storage:NoSchedule,slow:PreferNoSchedule
  - id: switched-off
    provider: external
    channel: main
    lifecycle_status: ready
    config_items:
      plugin: ipmi
      ipmi_machines: node-1 default 192.0.2.31
      boot_server: http://192.0.2.2
      install_disk: /dev/sda
      drain_surge: "false"
      flannel: "false"
      read_only_rbac: "false"
    node_pools:
      - {name: default, profile: worker, min_size: 1, max_size: 1}
