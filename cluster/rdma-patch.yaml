# Gives the workers of raycluster.yaml the nodes' RDMA devices, without which NCCL uses TCP:
#   kubectl patch raycluster swag-dist --type=json --patch-file=cluster/rdma-patch.yaml
# The resource is named by the nodes' device plugin: NVIDIA's network operator here, and on EKS
# vpc.amazonaws.com~1efa, with the number of cards. In a path, ~1 stands for /.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/resources/limits/rdma~1rdma_shared_device_a
  value: "1"
# RDMA locks more memory than a container may by default. IPC_LOCK, the usual remedy, does nothing for a
# user other than root. So lift-memlock, which KubeRay runs before `ray start`, lifts the limit itself.
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/securityContext
  value: {allowPrivilegeEscalation: true, capabilities: {add: [SYS_RESOURCE]}}
- op: add
  path: /spec/workerGroupSpecs/0/template/spec/containers/0/args
  value: [lift-memlock]
