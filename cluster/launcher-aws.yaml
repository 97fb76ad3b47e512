# For Ray's cluster launcher. docs/guides/clusters.md has the steps, and says what to put in place of the
# values in capitals. `ray up` makes a token in ~/.ray/auth_token, and gives it to every node.
cluster_name: swag-dist
max_workers: 4
idle_timeout_minutes: 5
provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
initialization_commands:
  - aws ecr get-login-password --region us-east-1 | docker login --username AWS --password-stdin REGISTRY
docker:
  image: REGISTRY/swag-dist:cuda
  container_name: swag-dist
  run_options: ["--ulimit nofile=65536:65536"]
  worker_run_options: [--gpus=all, --shm-size=64g, "--ulimit memlock=-1", --device=/dev/infiniband]
head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the head runs drivers, not workers
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image IMAGE_ID  # Ray's default is too old for CUDA 13
      # Ray's default profile may not pass a role on, which starting these workers needs.
      IamInstanceProfile: {Name: swag-dist-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500, VolumeType: gp3}}
      MetadataOptions: &metadata {HttpTokens: required}
      SubnetIds: [HEAD_SUBNET]
      SecurityGroupIds: [SECURITY_GROUP]
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 96, GPU: 8}
    node_config:
      InstanceType: p4d.24xlarge
      ImageId: *image
      IamInstanceProfile: {Name: swag-dist-worker}  # Ray gives workers none, and so no S3
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata
      InstanceMarketOptions: {MarketType: spot}
      Placement: {GroupName: swag-dist}
      NetworkInterfaces:  # EFA on each of its four network cards. Without it NCCL uses TCP.
        - &efa {NetworkCardIndex: 0, DeviceIndex: 0, InterfaceType: efa, SubnetId: GPU_SUBNET, Groups: [SECURITY_GROUP]}
        - {<<: *efa, NetworkCardIndex: 1, DeviceIndex: 1}
        - {<<: *efa, NetworkCardIndex: 2, DeviceIndex: 1}
        - {<<: *efa, NetworkCardIndex: 3, DeviceIndex: 1}
setup_commands: []
head_setup_commands: []
head_start_ray_commands:
  - restart-ray --head --port=6379 --autoscaling-config="$HOME/ray_bootstrap_config.yaml"
worker_start_ray_commands:
  - restart-ray --address="$RAY_HEAD_IP:6379"
