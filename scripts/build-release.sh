#!/usr/bin/env bash
# Build the wheel and both charts of the release TAG into FOLDER. Needs hatchling and helm on the PATH.
set -euo pipefail

tag=${1:?usage: build-release.sh TAG FOLDER}
folder=$(realpath -m "${2:?usage: build-release.sh TAG FOLDER}")
cd "$(dirname "$0")/.."

version=$(hatchling version)
if [[ $tag != "v$version" ]]; then
  echo "The tag is $tag, but the code's version is $version. Tag v$version, or change __version__ and run \`make charts\`." >&2
  exit 2
fi
hatchling build --target wheel --directory "$folder"
helm package charts/genk8s charts/genk8s-job --destination "$folder"
