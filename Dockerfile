# `shell` has the tools to work on Tutti. The last stage has Tutti installed, and runs the doctor and the benchmark.
# A driver before 580 needs a release of CUDA 12, such as 12.9.1.
ARG CUDA_RELEASE=13.0.0
FROM nvidia/cuda:${CUDA_RELEASE}-devel-ubuntu24.04 AS shell
COPY scripts/install-packages /tmp/
# The base image fixes the distribution's release, which keeps only its packages' latest versions.
# hadolint ignore=DL3008
RUN apt-get update -qq \
    && apt-get install -y -qq --no-install-recommends gdb make \
    && /tmp/install-packages build \
    && /tmp/install-packages test \
    && /tmp/install-packages packages \
    && rm -rf /var/lib/apt/lists/* /tmp/install-packages
WORKDIR /src
CMD ["bash"]

FROM shell AS installed
# Empty, it builds for every GPU.
ARG CUDA_ARCHS=""
COPY . .
RUN make install BUILD=/tmp/build CUDA_ARCHS="$CUDA_ARCHS" && ldconfig && rm -rf /tmp/build
# The doctor fails on what it finds, which is no reason to skip the benchmark.
CMD ["sh", "-c", "tutti doctor; exec tutti bench"]
