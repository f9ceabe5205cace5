node_image: ami-v1
release: v1
zones: eu-central-1a
group_per_zone: "false"
load_balanced: "false"
