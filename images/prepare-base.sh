#!/bin/sh
# Give a base image what it may lack, and make the virtual environment FOLDER on top of its Python.
set -eu

folder=${1:?usage: prepare-base.sh FOLDER}

if ! python3 -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "BASE_IMAGE needs python3, 3.11 or later, on its PATH." >&2
  exit 1
fi

missing=
python3 -c 'import ensurepip' 2>/dev/null || missing="$missing python3-venv"
# torch.compile builds its kernels' launchers with a compiler and Python's headers.
command -v g++ >/dev/null || missing="$missing g++"
test -e "$(python3 -c 'import sysconfig; print(sysconfig.get_path("include"))')/Python.h" || missing="$missing python3-dev"
test -e /etc/ssl/certs/ca-certificates.crt || missing="$missing ca-certificates"

if [ -n "$missing" ]; then
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends $missing >/dev/null
  apt-get clean
  rm -rf /var/lib/apt/lists/*
fi

# The base's Python may be externally managed, and may hold a torch worth keeping.
python3 -m venv --system-site-packages "$folder"
