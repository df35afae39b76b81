#!/usr/bin/env bash
# Install what the local cluster needs: Kubernetes from conda-forge into FOLDER/bin, and the container tools from Debian.
set -euo pipefail

folder=${1:?usage: install.sh FOLDER}
conda_packages=(kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd coredns)
# Each Debian package, by a file that shows it is there.
declare -A debian_packages=(
  [containerd]=ctr [runc]=runc [containernetworking-plugins]=/usr/lib/cni/bridge [buildah]=buildah
  [busybox-static]=busybox [mmdebstrap]=mmdebstrap [iptables]=iptables [iproute2]=ip [openssl]=openssl
  [skopeo]=skopeo [procps]=ps
)

missing=()
for package in "${!debian_packages[@]}"; do
  command -v "${debian_packages[$package]}" >/dev/null || missing+=("$package")
done
if ((${#missing[@]})); then
  echo "Installing ${missing[*]}"
  export DEBIAN_FRONTEND=noninteractive
  # A third-party source that is down must not stop Debian's own packages.
  apt-get update -qq || true
  apt-get install -qq --yes --no-install-recommends -o DPkg::Lock::Timeout=300 "${missing[@]}" >/dev/null
fi

if [[ $(cat "$folder/.installed" 2>/dev/null) != "${conda_packages[*]}" ]]; then
  echo "Installing ${conda_packages[*]}"
  installer=$(command -v micromamba || command -v mamba || command -v conda)
  rm -rf "$folder" && mkdir -p "$(dirname "$folder")"
  "$installer" create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge "${conda_packages[@]}"
  echo "${conda_packages[*]}" >"$folder/.installed"
fi
