# From the repository's root: docker build --file ops/Dockerfile --tag shoal .
# For GPUs, add --build-arg EXTRAS='[cuda]'. This file has not been built by the project's tests.
FROM python:3.11-slim-bookworm

# Triton compiles as it runs, so the compiler stays. KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends build-essential wget \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=""
RUN --mount=type=bind,target=/source \
    pip install --no-cache-dir --constraint /source/constraints.txt "/source${EXTRAS}"

RUN useradd --create-home --uid 1000 shoal
USER 1000
WORKDIR /home/shoal
ENV RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=""

EXPOSE 8000
CMD ["shoal", "serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
