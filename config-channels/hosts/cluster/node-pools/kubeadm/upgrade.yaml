# Upgrades a host that kubeadm has set up from apt's packages, to the item kubernetes_version, such as 1.35.1.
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
      command: [nsenter, -t, "1", -m, -u, -i, -n, -p, --, /bin/sh, -euc]
      args:
        - |
          version=${VERSION#v}
          case $version in
            1.*.*) ;;
            *) echo "kubernetes_version must have a patch version, such as 1.35.1." >&2; exit 1 ;;
          esac
          export DEBIAN_FRONTEND=noninteractive
          install_packages() {
            apt-get --yes --allow-change-held-packages -o DPkg::Lock::Timeout=600 -o Dpkg::Options::=--force-confold install "$@"
            apt-mark hold kubeadm kubectl kubelet
          }
          # Each minor version has a repository of its own.
          sed -i -E "s|:/v1\.[0-9]+/|:/v${version%.*}/|" /etc/apt/sources.list.d/kubernetes.*
          dpkg --configure --pending
          apt-get --error-on=any update
          install_packages "kubeadm=$version-*"
          # The first control-plane host upgrades the cluster, and every other host only itself.
          cluster=$version
          if [ -f /etc/kubernetes/manifests/kube-apiserver.yaml ]; then
            settings=$(kubectl --kubeconfig /etc/kubernetes/admin.conf --namespace kube-system get configmap kubeadm-config \
              --output 'jsonpath={.data.ClusterConfiguration}')
            cluster=$(echo "$settings" | sed -n 's/^kubernetesVersion: v//p')
          fi
          if [ "$cluster" = "$version" ]; then
            kubeadm upgrade node
          else
            kubeadm upgrade apply --yes "v$version"
          fi
          install_packages "kubelet=$version-*" "kubectl=$version-*"
          systemctl daemon-reload
          systemctl restart kubelet
