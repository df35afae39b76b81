#!/usr/bin/env bash
# Build the project's Dockerfile on a small Debian base made here, with no registry, into STATE_DIR/images/FAMILY.
#
#   build-image.sh STATE_DIR FAMILY TAG
#
# The base and the layers stay in STATE_DIR, so after a change of source only the last layer is built again.
set -euo pipefail
# buildah leaves a mount behind, with which the checkout could not be deleted.
[[ ${BUILD_UNSHARED-} ]] || BUILD_UNSHARED=1 exec unshare --mount "$0" "$@"

state=$(realpath -m "${1:?usage: build-image.sh STATE_DIR FAMILY TAG}") family=${2:?}
image=localhost/genk8s-$family:${3:?} folder=$state/images/$family
root=$(realpath "$(dirname "$0")/../..")
base=localhost/genk8s-test-base:bookworm
buildah=(buildah --root "$state/buildah" --runroot "$state/buildah-run" --storage-driver overlay)
mkdir -p "$folder"

if ! "${buildah[@]}" inspect --type image $base >/dev/null 2>&1; then
  echo "Making the base image"
  mmdebstrap --quiet --variant apt --include python3,ca-certificates --dpkgopt force-unsafe-io \
    --dpkgopt 'path-exclude=/usr/share/doc/*' --dpkgopt 'path-exclude=/usr/share/locale/*' bookworm "$state/base.tar"
  container=$("${buildah[@]}" from scratch)
  "${buildah[@]}" add --quiet "$container" "$state/base.tar" /
  "${buildah[@]}" config --env PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$container"
  "${buildah[@]}" commit --quiet --rm "$container" $base >/dev/null
  rm "$state/base.tar"
fi >&2

# pip in the build is set up like pip here, and sees the files and folders that those settings name.
echo "[global]" >"$state/pip.conf"
volumes=(--volume "$state/pip.conf:/etc/pip.conf:ro")
for key in cert index-url extra-index-url find-links; do
  value=$(python3 -m pip config list | sed -nE "s/^(global|install|:env:)\.$key='(.*)'$/\2/p" | head -n 1)
  [[ $value ]] || continue
  echo "$key = ${value//\\n/ }" >>"$state/pip.conf"
  for location in ${value//\\n/ }; do
    path=${location#file://}
    # A local index links to files that lie beside it.
    [[ $key == *index-url ]] && path=$(dirname "$path")
    [[ $path == /?* && -e $path ]] && volumes+=(--volume "$path:$path:ro")
  done
done

source=(--build-arg BASE_IMAGE=$base --build-arg FAMILY="$family" "$root")
if [[ $family == s3 ]]; then
  # With this machine's micromamba, and the authorities that it trusts, the base stands in for micromamba's own image.
  source=(--build-arg S3_BASE_IMAGE=$base --volume "$(command -v micromamba):/usr/local/bin/micromamba:ro"
    --volume "${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}:/etc/ssl/certs/ca-certificates.crt:ro" "$root/images/s3")
fi

echo "Building $image (log: $state/build.log)"
"${buildah[@]}" build --layers --pull-never --isolation chroot --network host "${volumes[@]}" \
  --tag "$image" "${source[@]}" >"$state/build.log" 2>&1 || { tail -n 30 "$state/build.log" >&2 && exit 1; }

# An OCI folder has a file for each layer, so only new layers are written. Those of earlier builds are dropped.
rm -f "$folder/index.json"
skopeo copy --quiet --dest-oci-accept-uncompressed-layers \
  "containers-storage:[overlay@$state/buildah+$state/buildah-run]$image" "oci:$folder:$image"
cd "$folder/blobs/sha256"
manifest=$(grep -oE '[0-9a-f]{64}' ../../index.json)
for blob in *; do grep -q "$blob" ../../index.json "$manifest" || rm "$blob"; done
