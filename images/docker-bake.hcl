# From the repository's root: REGISTRY=registry.example.com/team docker buildx bake --file images/docker-bake.hcl --push

variable "REGISTRY" { default = "localhost" }
variable "TAG" { default = "0.1.0" }
# Null leaves the Dockerfile's default.
variable "BASE_IMAGE" { default = null }

target "default" {
  name   = family
  matrix = { family = ["base", "ebm", "flowsr", "jump", "mira", "randar", "vq"] }
  args   = { FAMILY = family, BASE_IMAGE = BASE_IMAGE }
  tags   = ["${REGISTRY}/genk8s-${family}:${TAG}"]
}
