# Installs the operating system's updates, and reboots once. Raise the item os_patch to do it again.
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
        - {name: PATCH, value: {{ printf "%q" .NodePool.ConfigItems.os_patch }} }
      command: [nsenter, -t, "1", -m, -u, -i, -n, -p, --, /bin/sh, -euc]
      args:
        - |
          record=/var/lib/clm-os-patch
          boot=$(cat /proc/sys/kernel/random/boot_id)
          if [ "$(sed -n 1p $record 2>/dev/null)" = "$PATCH" ] && [ "$(sed -n 2p $record)" != "$boot" ]; then
            echo "The host has rebooted since patch $PATCH."
            exit 0
          fi
          # The packages of Kubernetes stay as they are, since they have to be upgraded in their own order.
          if command -v apt-get >/dev/null; then
            export DEBIAN_FRONTEND=noninteractive
            dpkg --configure --pending
            for package in kubeadm kubectl kubelet; do
              if dpkg --status $package >/dev/null 2>&1; then apt-mark hold $package; fi
            done
            apt-get --error-on=any update
            apt-get --yes --with-new-pkgs -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confold upgrade
          else
            dnf --assumeyes --exclude 'kube*' upgrade
          fi
          printf '%s\n' "$PATCH" "$boot" >$record
          sync
          systemctl reboot
          # The reboot cuts this short, and clm then runs the Pod again.
          sleep 600
          exit 1
