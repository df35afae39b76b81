# Runs .ci/run and, for a tag such as v0.1.0, publishes. CONTRIBUTING.md lists the repository's variables.
name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

defaults:
  run:
    shell: bash

jobs:
  test:
    # The cluster's tests need root and cgroup v1, which a hosted runner lacks.
    runs-on: ${{ github.event_name == 'push' && vars.CI_RUNNER || 'ubuntu-24.04' }}
    timeout-minutes: 90
    env:
      PIP_EXTRA_INDEX_URL: ${{ vars.CPU_TORCH_INDEX }}
      PIP_NO_CACHE_DIR: "1"
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - name: Make room for torch's CUDA build
        if: runner.environment == 'github-hosted' && !vars.CPU_TORCH_INDEX
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Let the cluster's tests skip
        if: runner.environment == 'github-hosted'
        run: echo "GENK8S_TEST_CLUSTER_REQUIRED=" >>"$GITHUB_ENV"
      - name: Fetch Kubeflow's CRDs for the cluster's tests
        if: runner.environment != 'github-hosted'
        env:
          SOURCE: https://raw.githubusercontent.com/kubeflow/trainer
        run: |
          curl --fail --silent --show-error --fail-early --create-dirs --output-dir "$RUNNER_TEMP/files/crds" \
            --remote-name-all "$SOURCE/v1.9.4/manifests/base/crds/kubeflow.org_pytorchjobs.yaml" \
            "$SOURCE/v2.3.0/manifests/base/crds/trainer.kubeflow.org_{trainjobs,trainingruntimes}.yaml"
          echo "GENK8S_TEST_FILES=$RUNNER_TEMP/files" >>"$GITHUB_ENV"
      - run: .ci/run
      - if: github.ref_type == 'tag'
        run: make test-install

  publish:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    permissions:
      contents: write
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4
      - name: Build the wheel and the charts
        run: |
          pip install --constraint requirements.lock hatchling
          scripts/build-release.sh "$GITHUB_REF_NAME" dist
      - name: Log in to the registry
        env:
          # The workflow's own token goes only to a registry that is declared to be GitHub's.
          LOGIN: ${{ vars.REGISTRY_USER == 'github' && github.actor || vars.REGISTRY_USER }}
          PASSWORD: ${{ vars.REGISTRY_USER == 'github' && github.token || secrets.REGISTRY_PASSWORD }}
        run: |
          : "${REGISTRY:?Set the variable REGISTRY.}" "${LOGIN:?Set the variable REGISTRY_USER.}"
          : "${PASSWORD:?Set the secret REGISTRY_PASSWORD.}"
          docker login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
          helm registry login "${REGISTRY%%/*}" --username "$LOGIN" --password-stdin <<<"$PASSWORD"
      - name: Make room for the CUDA base image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Push the images
        run: make push BUILDER=docker
      - name: Push the charts
        run: for chart in dist/*.tgz; do helm push "$chart" "oci://$REGISTRY"; done
      - name: Release the wheel and the charts
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
