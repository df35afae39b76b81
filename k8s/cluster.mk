# Images and the local test cluster.

REGISTRY ?= localhost
TAG ?= $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' trainers/genk8s_trainers/__init__.py)
# `s3` is the image of the chart's trial S3 server.
FAMILIES ?= $(filter-out torch common,$(basename $(notdir $(wildcard images/requirements/*.txt)))) s3
# Docker where its engine answers, and buildah elsewhere.
BUILDER ?= $(shell docker info >/dev/null 2>&1 && echo docker || echo buildah)

.PHONY: images push image-requirements test-cluster test-drill test-images cluster

images: ## Build each family's image and the trial S3 server's (REGISTRY, TAG, FAMILIES, BASE_IMAGE, BUILDER)
	@command -v $(firstword $(BUILDER)) >/dev/null || { echo "Building images needs a running Docker engine or buildah." >&2; exit 2; }
	for family in $(FAMILIES); do \
	  if [ $$family = s3 ]; then source=images/s3; \
	  else source="$(if $(BASE_IMAGE),--build-arg BASE_IMAGE=$(BASE_IMAGE)) --build-arg FAMILY=$$family ."; fi; \
	  BUILDAH_LAYERS=true $(BUILDER) build $(BUILD_FLAGS) --tag $(REGISTRY)/genk8s-$$family:$(TAG) $$source || exit; \
	done

push: ## Build the images and push them to REGISTRY
	@test "$(REGISTRY)" != localhost || { echo "Say where to: make push REGISTRY=registry.example.com/team" >&2; exit 2; }
	$(MAKE) images
	for family in $(FAMILIES); do $(BUILDER) push $(PUSH_FLAGS) $(REGISTRY)/genk8s-$$family:$(TAG) || exit; done

image-requirements: ## Pin the images' requirements from pyproject.toml and the lock
	$(BIN)/python images/pin.py

test-cluster: $(VENV) $(PROGRAMS) ## Train in real pods, on a throwaway local Kubernetes (needs root; PYTEST_FLAGS="-m cluster" adds the long cases)
	k8s/test-cluster/run.sh $(BIN)/pytest --numprocesses $(WORKERS) --dist loadgroup -m 'cluster and not chaos' tests/cluster $(PYTEST_FLAGS)

test-drill: $(VENV) $(PROGRAMS) ## Run `genk8s drill` for each kind of job, and with parts broken on purpose (needs root)
	k8s/test-cluster/run.sh $(BIN)/pytest -m '' tests/drill tests/cluster/test_drill.py $(PYTEST_FLAGS)

test-images: $(VENV) $(PROGRAMS) ## Build each family's image, and train in pods from it (FAMILIES; needs root)
	GENK8S_TEST_IMAGES="$(FAMILIES)" k8s/test-cluster/run.sh $(BIN)/pytest -m cluster \
	  tests/cluster/test_families.py tests/cluster/test_submit_routes.py

cluster: $(VENV) $(PROGRAMS) ## Keep that cluster up until Ctrl-C, for k8s/test-cluster/enter.sh
	k8s/test-cluster/run.sh sleep infinity
