# Between them, these clusters set every item of config-channels/eks, and use each profile with each bootstrap format.
# `service_cidr` stands for what EKS would report. It is the lab's range, so that the DNS Service can be applied there.
clusters:
  # Every default.
  - id: plain
    alias: plain
    local_id: plain
    provider: eks
    infrastructure_account: aws:111111111111
    region: eu-central-1
    lifecycle_status: ready
    config_items:
      service_cidr: 10.96.0.0/16
    node_pools:
      - {name: default, profile: on-demand, instance_types: [m7i.large], min_size: 2, max_size: 4}
      - {name: spot, profile: spot, instance_types: [m7i.xlarge, m7i.large], min_size: 0, max_size: 20}
      - {name: gpu, profile: gpu, instance_types: [g6.xlarge], min_size: 0, max_size: 2}

  # Every add-on, on Bottlerocket, with an id that is not its name.
  - id: aws:222222222222:us-west-2:full
    alias: full
    local_id: full
    provider: eks
    infrastructure_account: aws:222222222222
    region: us-west-2
    lifecycle_status: ready
    config_items:
      service_cidr: 10.96.0.0/16
      network_cidr: 10.42.0.0/16
      nat_per_zone: "true"
      api_allowed_cidrs: 192.0.2.0/24,198.51.100.7/32
      admin_principals: arn:aws:iam::222222222222:role/operators
      reader_principals: arn:aws:iam::222222222222:role/developers,arn:aws:iam::222222222222:role/auditors
      bootstrap: bottlerocket
      log_retention_days: "7"
      external_dns: "true"
      dns_zone_ids: Z0000000001,Z0000000002
      clm_agent: "true"
      clm_agent_image: registry.example.org:5000/clm:1.2.3
    node_pools:
      - {name: default, profile: on-demand, instance_types: [m7i.large], min_size: 3, max_size: 9}
      - name: spot
        profile: spot
        instance_types: [m7g.large]
        min_size: 0
        max_size: 20
        config_items:
          on_demand_base: "3"
          disk_size: "200"
          labels: dedicated=batch,example.org/team=data
          taints: dedicated=batch:NoExecute,slow
      - name: gpu
        profile: gpu
        instance_types: [g6.12xlarge]
        discount_strategy: spot
        min_size: 0
        max_size: 2
        config_items: {zone_number: "3", on_demand_base: "0"}

  # No add-on, in two zones, on other versions.
  - id: bare
    alias: bare
    local_id: bare
    provider: eks
    infrastructure_account: aws:111111111111
    region: eu-central-1
    lifecycle_status: ready
    config_items:
      service_cidr: 10.96.0.0/16
      kubernetes_version: "1.34"
      al2023_release: v20260625
      bottlerocket_release: v1.51.0-47438798
      kube_proxy_version: v1.34.6-eksbuild.13
      zones: b,c
      drain_surge: "false"
      cluster_autoscaler: "false"
      ebs_csi: "false"
      load_balancer_controller: "false"
      metrics_server: "false"
      network_policy: "false"
      nvidia_device_plugin: "false"
      reader_roles: "false"
      log_shipping: "false"
    node_pools:
      - name: arm
        profile: on-demand
        instance_types: [m7g.large]
        min_size: 1
        max_size: 1
        config_items: {disk_size: "80", labels: dedicated=web, taints: "dedicated=web:PreferNoSchedule,slow"}
      - name: rocket
        profile: on-demand
        instance_types: [m7i.large]
        min_size: 1
        max_size: 1
        config_items: {bootstrap: bottlerocket}

  # DNS records under another owner, and an agent pinned by digest.
  - id: heir
    alias: heir
    local_id: heir
    provider: eks
    infrastructure_account: aws:111111111111
    region: eu-central-1
    lifecycle_status: ready
    config_items:
      service_cidr: 10.96.0.0/16
      cluster_autoscaler_version: v1.35.1
      external_dns: "true"
      dns_zone_ids: Z0000000003
      dns_owner_id: ancestor
      dns_txt_prefix: _owner.
      clm_agent: "true"
      clm_agent_image: registry.example.org/clm@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
    node_pools:
      - {name: default, profile: on-demand, instance_types: [m7i.large], min_size: 2, max_size: 4}
