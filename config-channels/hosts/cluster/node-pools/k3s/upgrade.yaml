# Upgrades a k3s server or agent to the item kubernetes_version, such as 1.35.1.
# The script runs as root on the host itself. It must be safe to repeat, and any change to it runs it on every host.
apiVersion: v1
kind: Pod
spec:
  hostPID: true
  priorityClassName: system-node-critical
  automountServiceAccountToken: false
  containers:
    - name: upgrade
      image: {{ printf "%q" .NodePool.ConfigItems.upgrade_image }}
      securityContext: {privileged: true}
      env:
        - {name: VERSION, value: {{ printf "%q" .NodePool.ConfigItems.kubernetes_version }} }
        - {name: RELEASE, value: {{ printf "%q" .NodePool.ConfigItems.k3s_release }} }
        - {name: DOWNLOADS, value: {{ printf "%q" .NodePool.ConfigItems.k3s_downloads }} }
      command: [nsenter, -t, "1", -m, -u, -i, -n, -p, --, /bin/sh, -euc]
      args:
        - |
          case $(uname -m) in
            x86_64) arch=amd64 file=k3s ;;
            aarch64) arch=arm64 file=k3s-arm64 ;;
            *) echo "This profile does not know the architecture $(uname -m)." >&2; exit 1 ;;
          esac
          url=$DOWNLOADS/v${VERSION#v}%2B$RELEASE
          program=$(command -v k3s)
          curl --fail --silent --show-error --location --output "$program.new" "$url/$file"
          sums=$(curl --fail --silent --show-error --location "$url/sha256sum-$arch.txt")
          echo "$sums" | sed -n "s|  $file\$|  $program.new|p" | sha256sum --check
          chmod 755 "$program.new"
          mv "$program.new" "$program"
          # Containers outlast the restart, and this one with them.
          if systemctl is-enabled --quiet k3s-agent 2>/dev/null; then
            systemctl restart k3s-agent
          else
            systemctl restart k3s
          fi
