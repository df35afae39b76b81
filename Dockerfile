# One image per family; `make images` builds them all. Any Debian or Ubuntu base with Python 3.11 or later will do.
ARG BASE_IMAGE=docker.io/pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime

# What all families share, with what changes least first. A base that has the pinned torch keeps its own build.
FROM ${BASE_IMAGE} AS common
USER root
COPY images/prepare-base.sh /opt/
RUN sh /opt/prepare-base.sh /opt/genk8s
ENV PATH=/opt/genk8s/bin:$PATH
COPY images/requirements/torch.txt /opt/genk8s/requirements/
RUN pip install --no-cache-dir --requirement /opt/genk8s/requirements/torch.txt
COPY images/requirements/common.txt images/without-dependencies.txt /opt/genk8s/requirements/
RUN pip install --no-cache-dir --requirement /opt/genk8s/requirements/common.txt \
    && pip install --no-cache-dir --no-deps --requirement /opt/genk8s/requirements/without-dependencies.txt

FROM common AS family
ARG FAMILY=randar
COPY images/requirements/${FAMILY}.txt /opt/genk8s/requirements/
RUN pip install --no-cache-dir --requirement /opt/genk8s/requirements/${FAMILY}.txt

FROM family AS source
RUN pip install --no-cache-dir hatchling
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY cli cli
COPY trainers trainers
ARG FAMILY=randar
# With no index, the install fails here, and not in a pod, if the pinned requirements lack something.
RUN hatchling build --target wheel \
    && wheel=$(echo dist/*.whl) \
    && pip install --quiet --dry-run --no-index "$wheel[train,$FAMILY]" \
    && pip install --quiet --no-deps --prefix /installed "$wheel"

FROM family
COPY images/prepare-rdma.sh images/lock-memory.cpp /opt/
RUN sh /opt/prepare-rdma.sh /opt/genk8s
# Any user id will do, as on OpenShift. torch asks for the user's name, which a numeric user has only through USER.
ENV PATH=/opt/genk8s/entry:$PATH HOME=/tmp USER=genk8s PYTHONUNBUFFERED=1 PYTHONHASHSEED=0
WORKDIR /tmp
USER 1000:1000
EXPOSE 9400
ENTRYPOINT ["python", "-m", "genk8s_trainers.launcher"]
COPY --from=source /installed /opt/genk8s
