# On a running Ray cluster that has Shoal on every node: serve deploy cluster/serve.yaml
# The keys come from $SHOAL_API_KEY and $SHOAL_ADMIN_KEY where Ray was started, or from `args`.
proxy_location: EveryNode
http_options:
  host: 127.0.0.1 # 0.0.0.0 to serve other machines
  port: 8000

applications:
  - name: shoal
    route_prefix: /
    import_path: shoal:build_app
    args: # any key of a config file
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      min-replicas: 1
      max-replicas: 4
