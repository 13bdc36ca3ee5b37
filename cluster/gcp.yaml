# Shoal on Google Cloud. Fill in the project and the image, then: make up CLUSTER=cluster/gcp.yaml
# This file is checked against Ray's schema, and has not been run.
cluster_name: shoal
max_workers: 8
idle_timeout_minutes: 10

# Clients reach the endpoint only once a firewall rule lets them in to port 8000 of the head.
provider:
  type: gcp
  project_id: my-project
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

available_node_types:
  head:
    resources: {CPU: 8}
    node_config:
      machineType: n2-standard-8
      disks: &disk
        - boot: true
          autoDelete: true
          type: PERSISTENT
          initializeParams:
            diskSizeGb: 300
            # Ubuntu 24.04 with NVIDIA's driver and the CUDA toolkit
            sourceImage: projects/my-project/global/images/family/my-image
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, memory: 20000000000} # the autoscaler asks for a node only if these cover a rank
    node_config:
      machineType: g2-standard-8
      disks: *disk
      scheduling:
        - onHostMaintenance: TERMINATE

head_node_type: head

file_mounts:
  ~/shoal-source: dist/shoal
  ~/fleet.yaml: cluster/cloud-fleet.yaml

setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update --quiet
  - sudo apt-get -o DPkg::Lock::Timeout=600 install --yes --quiet build-essential python3-venv python3-dev rsync

head_setup_commands:
  - bash ~/shoal-source/cluster/set-up-node.sh google-api-python-client cryptography

worker_setup_commands:
  - bash ~/shoal-source/cluster/set-up-node.sh

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - shoal serve --config ~/fleet.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
