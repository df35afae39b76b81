#!/usr/bin/env bash
# Install the programs that the tests start, from conda-forge, into FOLDER/programs/bin.
set -euo pipefail

folder=${1:?usage: install-programs.sh FOLDER}
packages=(minio-server kubernetes-helm)

installer=$(command -v micromamba || command -v mamba || command -v conda) || {
  echo "The tests need ${packages[*]} from conda-forge. Install micromamba, mamba or conda, and run this again." >&2
  exit 2
}
action=create
[[ -d $folder/programs/conda-meta ]] && action=install
mkdir -p "$folder"
"$installer" $action --quiet --yes --prefix "$(cd "$folder" && pwd)/programs" --override-channels --channel conda-forge "${packages[@]}"
