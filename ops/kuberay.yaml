# Shoal under the KubeRay operator. Push the image of ops/Dockerfile, name it below, and then:
#   kubectl create secret generic shoal-keys --from-literal=SHOAL_API_KEY=... --from-literal=SHOAL_ADMIN_KEY=...
#   kubectl apply --filename ops/kuberay.yaml
# The endpoint is port 8000 of the service shoal-serve-svc. This file has not been run on Kubernetes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: shoal-state
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: shoal
spec:
  upgradeStrategy:
    type: None # a second cluster could not share the state's folder; new `args` roll within this one
  serveConfigV2: |
    proxy_location: EveryNode
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: shoal
        route_prefix: /
        import_path: shoal:build_app
        args:
          gateways: 2
          state-dir: /state
          model: HuggingFaceTB/SmolLM2-135M-Instruct
          device: cuda
          deterministic: true
          attention-backend: triton
          min-replicas: 1
          max-replicas: 8
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          securityContext:
            fsGroup: 1000
          containers:
            - name: ray-head
              image: shoal:latest
              envFrom:
                - secretRef: {name: shoal-keys}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: state, mountPath: /state}
          volumes:
            - name: state
              persistentVolumeClaim: {claimName: shoal-state}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: ray-worker
                image: shoal:latest
                envFrom:
                  - secretRef: {name: shoal-keys}
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
