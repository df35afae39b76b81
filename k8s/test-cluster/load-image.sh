#!/usr/bin/env bash
# Inside the local cluster: give its containerd those parts of an OCI folder that it lacks.
set -euo pipefail

cd "${1:?usage: load-image.sh FOLDER}"
present=$(ctr -n k8s.io content ls --quiet)
files=(oci-layout index.json)
for blob in blobs/sha256/*; do
  [[ $present == *"${blob##*/}"* ]] || files+=("$blob")
done
tar --create "${files[@]}" | ctr -n k8s.io images import - >/dev/null
