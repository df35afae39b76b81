# From the repository's root: REGISTRY=registry.example.com/team docker buildx bake --file images/docker-bake.hcl --push

variable "REGISTRY" { default = "localhost" }
variable "TAG" { default = "0.1.0" }
# Null leaves the Dockerfile's default.
variable "BASE_IMAGE" { default = null }
variable "S3_BASE_IMAGE" { default = null }

group "default" {
  targets = ["families", "s3"]
}

target "s3" {
  context = "images/s3"
  args    = { S3_BASE_IMAGE = S3_BASE_IMAGE }
  tags    = ["${REGISTRY}/genk8s-s3:${TAG}"]
}

target "families" {
  name   = family
  matrix = { family = ["base", "ebm", "flowsr", "jump", "mira", "randar", "vq"] }
  args   = { FAMILY = family, BASE_IMAGE = BASE_IMAGE }
  tags   = ["${REGISTRY}/genk8s-${family}:${TAG}"]
}
