# What cluster/aws.yaml and cluster/gcp.yaml serve. Any key of docs/serving.md may go here.
version: 1
ray-address: auto
detach: true
wait-for-nodes: true
host: 0.0.0.0 # on the head, behind the keys in its ~/.shoal-keys
port: 8000
state-dir: ~/shoal-state

device: cuda # the head has no GPU, so it must be named
deterministic: true # refuses a model whose streams would not keep their bits when they move
hold-timeout: 900 # a new node takes minutes

models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    min-replicas: 1
    max-replicas: 8
