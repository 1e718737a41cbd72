# One image for all three services. From the repository's root:
#   docker build -f deploy/Dockerfile -t tooluniverse-mesh:0.1.0 .
ARG BASE=python:3.15-slim

FROM ${BASE} AS build
WORKDIR /src
COPY . .
RUN python -m venv --without-pip /opt/toolmesh \
 && pip --python /opt/toolmesh/bin/python install --no-cache-dir ".[postgres,redis]"

FROM ${BASE}
COPY --from=build /opt/toolmesh /opt/toolmesh
RUN useradd --uid 10001 --user-group --create-home toolmesh
ENV PATH=/opt/toolmesh/bin:$PATH
# glibc's allocator, as described in mallopt(3). With one arena, gRPC's threads do not each retain a
# large message. The thresholds, 32 and 64 MiB, retain freed memory, so that large results cause no
# page faults.
ENV MALLOC_ARENA_MAX=1 MALLOC_MMAP_THRESHOLD_=33554432 MALLOC_TRIM_THRESHOLD_=67108864
# A numeric UID, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001
WORKDIR /home/toolmesh
ENTRYPOINT ["tu"]
CMD ["--help"]
