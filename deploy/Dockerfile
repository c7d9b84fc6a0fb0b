# Untested: no image has been built from this file. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t depthbatch .
FROM python:3.11-slim

# On a GPU, Triton needs a C compiler. Python.h comes with this image.
# Ray, and the wget that KubeRay's probes call, are only for deploy/kuberay.yaml.
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev wget \
    && rm -r /var/lib/apt/lists/*
COPY pyproject.toml constraints.txt README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir --constraint /source/constraints.txt "/source[ray]" && rm -r /source

# All that is written goes under /data: models, compiled kernels, the request log and batch jobs.
RUN useradd --uid 1000 --home-dir /data --create-home depthbatch
USER 1000
WORKDIR /data
VOLUME /data
ENV HOME=/data

EXPOSE 8000
ENTRYPOINT ["depthbatch"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
