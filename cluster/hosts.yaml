# Shoal on your own hosts. Fill in the addresses and the login, then: make up CLUSTER=cluster/hosts.yaml
cluster_name: shoal

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/id_ed25519

file_mounts:
  ~/shoal-source: dist/shoal
  ~/fleet.yaml: cluster/fleet.yaml

setup_commands:
  - bash ~/shoal-source/cluster/set-up-node.sh

# Ray's second autoscaler does not start workers on listed hosts, so these use the first.
head_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
  - shoal serve --config ~/fleet.yaml

# `ray down` does not reach listed workers. With --block, all of Ray there ends once the head has gone.
worker_start_ray_commands:
  - ray stop
  - pkill --full '[r]ay start --block' || true # the last one, which `ray stop` leaves waiting
  - ulimit -n "$(ulimit -Hn)"; RAY_enable_autoscaler_v2=0 nohup setsid --fork ray start --block --address=$RAY_HEAD_IP:6379 >~/ray-worker.log 2>&1
