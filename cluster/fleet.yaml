# What cluster/hosts.yaml serves. Any key of docs/serving.md may go here.
version: 1
ray-address: auto
detach: true
wait-for-nodes: true # the workers join after the head
room-timeout: 10 # no further hosts will come
host: 0.0.0.0 # on the head, behind the keys in its ~/.shoal-keys
port: 8000
state-dir: ~/shoal-state

models:
  - model: HuggingFaceTB/SmolLM2-135M-Instruct
    min-replicas: 1
    max-replicas: 4
