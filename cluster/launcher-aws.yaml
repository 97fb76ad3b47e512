# For Ray's cluster launcher: `ray up cluster/launcher-aws.yaml`, then `ray dashboard` to forward
# port 8265. Set the image, and a GPU machine image (ImageId) for your region.
cluster_name: swag-dist
max_workers: 4
provider:
  type: aws
  region: us-east-1
auth:
  ssh_user: ubuntu
docker:
  image: swag-dist:cuda
  container_name: swag-dist
  run_options: [--shm-size=64g]
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token  # made by: ray get-auth-token --generate
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 96, GPU: 8}
    node_config:
      InstanceType: p4d.24xlarge
      InstanceMarketOptions: {MarketType: spot}
setup_commands: []
head_setup_commands: [pip install --user boto3]  # the autoscaler needs it
head_start_ray_commands:
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray start --address="$RAY_HEAD_IP:6379"
