# Shoal on AWS. Fill in the image, then: make up CLUSTER=cluster/aws.yaml
# This file is checked against Ray's schema, and has not been run.
cluster_name: shoal
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
  # Ray opens only SSH from outside. To let clients reach the endpoint, name their network:
  # security_group:
  #   GroupName: shoal
  #   IpPermissions:
  #     - {IpProtocol: TCP, FromPort: 8000, ToPort: 8000, IpRanges: [{CidrIp: 203.0.113.0/24}]}

auth:
  ssh_user: ubuntu

available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image ami-00000000000000000 # Ubuntu 24.04 with NVIDIA's driver and the CUDA toolkit, in your region
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {} # Ray looks up the instance type's GPUs and memory
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk

head_node_type: head

file_mounts:
  ~/shoal-source: dist/shoal
  ~/fleet.yaml: cluster/cloud-fleet.yaml

setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update --quiet
  - sudo apt-get -o DPkg::Lock::Timeout=600 install --yes --quiet build-essential python3-venv python3-dev rsync

head_setup_commands:
  - bash ~/shoal-source/cluster/set-up-node.sh boto3

worker_setup_commands:
  - bash ~/shoal-source/cluster/set-up-node.sh

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - shoal serve --config ~/fleet.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
