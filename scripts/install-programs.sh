#!/usr/bin/env bash
# Install the programs that the tests start into FOLDER/programs/bin. Nothing needs root or touches the system.
set -euo pipefail

folder=${1:?usage: install-programs.sh FOLDER}
mkdir -p "$folder"
prefix=$(cd "$folder" && pwd)/programs

install_from_conda_forge() {
  local installer action=create
  installer=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "The tests need $* from conda-forge. Install micromamba, mamba or conda, and run this again." >&2
    exit 2
  }
  [[ -d $prefix/conda-meta ]] && action=install
  "$installer" $action --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
}

# conda-forge's prometheus comes without promtool, so it is unpacked from the distribution's package.
install_promtool() (
  [[ -x $prefix/bin/promtool ]] && return
  if found=$(command -v promtool); then
    ln -sf "$found" "$prefix/bin/promtool"
    return
  fi
  command -v apt-get >/dev/null || {
    echo "The tests need promtool, which comes with Prometheus. Put it on the PATH and run this again." >&2
    exit 2
  }
  scratch=$(mktemp -d)
  trap 'rm -rf "$scratch"' EXIT
  cd "$scratch"
  mkdir -p lists/partial cache/archives/partial
  apt=(apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update
  # It has a package of its own from Debian 13 and Ubuntu 24.04.
  "${apt[@]}" download promtool 2>/dev/null || "${apt[@]}" download prometheus
  dpkg-deb --extract ./*.deb unpacked
  install unpacked/usr/bin/promtool "$prefix/bin/promtool"
)

install_from_conda_forge minio-server kubernetes-helm prometheus actionlint
install_promtool
# The pretend GPU has a part in C++.
command -v g++ >/dev/null || install_from_conda_forge gxx
