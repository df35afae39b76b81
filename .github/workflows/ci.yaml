# Runs .ci/run and the drill and, for a tag such as v0.1.0, publishes. CONTRIBUTING.md lists the repository's variables.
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

  # The same drill as in `make test-drill`, but with Kubeflow's real operators in the place of stand-ins.
  drill:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - kind: job
          - kind: pytorchjob
            operator: k8s/prerequisites/training-operator
            namespace: kubeflow
          - kind: trainjob
            operator: https://github.com/kubeflow/trainer.git/manifests/overlays/manager?ref=v2.3.0
            namespace: kubeflow-system
    env:
      KIND: ${{ matrix.kind }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: azure/setup-helm@v4
      - uses: helm/kind-action@v1
        with:
          cluster_name: kind
      - name: Make room for torch's CUDA build
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install the operator
        if: matrix.operator
        env:
          OPERATOR: ${{ matrix.operator }}
          NAMESPACE: ${{ matrix.namespace }}
        run: |
          kubectl apply --server-side --kustomize "$OPERATOR"
          kubectl wait deployment --all --namespace "$NAMESPACE" --for condition=Available --timeout 5m
      - name: Build the images
        run: make images BUILDER=docker FAMILIES="base s3" TAG=ci BASE_IMAGE=docker.io/library/python:3.11-slim
      - name: Install the platform
        run: |
          docker builder prune --all --force
          kind load docker-image localhost/genk8s-base:ci localhost/genk8s-s3:ci
          kubectl apply --filename k8s/prerequisites/namespace.yaml
          kubectl create serviceaccount researcher --namespace ml
          helm install genk8s charts/genk8s --namespace ml --wait --timeout 5m \
            --set "s3.enabled=true,image.registry=localhost,image.tag=ci,jobs.kind=$KIND" \
            --set 'researchers.serviceAccounts={researcher}'
      - name: Install the client, which has no torch
        run: pip install --constraint requirements.lock .
      - name: Drill, as a researcher
        env:
          AWS_ENDPOINT_URL_S3: http://127.0.0.1:9000
        run: |
          kubectl port-forward --namespace ml service/genk8s-s3 9000 >/dev/null &
          curl --fail --silent --retry 30 --retry-delay 1 --retry-all-errors "$AWS_ENDPOINT_URL_S3/minio/health/cluster"
          secret=$(kubectl get configmap genk8s-defaults --namespace ml --output 'jsonpath={.data.secret}')
          for key in AWS_ACCESS_KEY_ID AWS_SECRET_ACCESS_KEY; do
            export "$key=$(kubectl get secret "$secret" --namespace ml --output "jsonpath={.data.$key}" | base64 --decode)"
          done
          kubectl config set-credentials researcher --token "$(kubectl create token researcher --namespace ml)"
          kubectl config set-context researcher --cluster kind-kind --user researcher --namespace ml
          genk8s drill --nodes 2 --context researcher
      - name: Show the cluster's events
        if: failure()
        run: kubectl get events --all-namespaces --sort-by lastTimestamp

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
