# README.md describes each item.
os_patch: "1"
upgrade_image: busybox:1.37.0
k3s_release: k3s1
k3s_downloads: https://github.com/k3s-io/k3s/releases/download

drain_surge: "true"
