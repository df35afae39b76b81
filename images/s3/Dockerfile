# The server of the platform chart's `s3.enabled`: conda-forge's build of MinIO, which is under the AGPL 3.0.
ARG S3_BASE_IMAGE=docker.io/mambaorg/micromamba:2

FROM ${S3_BASE_IMAGE}
USER root
RUN MAMBA_ROOT_PREFIX=/tmp/mamba CONDA_PKGS_DIRS=/tmp/mamba/pkgs micromamba create --quiet --yes --prefix /opt/minio \
      --override-channels --channel conda-forge minio-server=2025.01.20.14.49.07 \
    && find /tmp/mamba -path "*/minio-server-*/info/licenses" -exec cp -r {} /opt/minio/ \; \
    && rm -rf /tmp/mamba
ENV PATH=/opt/minio/bin:$PATH HOME=/tmp
USER 1000:1000
EXPOSE 9000
ENTRYPOINT ["minio"]
