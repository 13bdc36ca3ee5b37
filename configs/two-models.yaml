# shoal serve --config configs/two-models.yaml
version: 1
port: 8000
max-model-len: 4096 # for every model that does not set its own

models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    served-model-name: small
    replicas: 2
  - model: HuggingFaceTB/SmolLM2-360M-Instruct
    served-model-name: large
    kv-cache-memory-bytes: 1GiB
