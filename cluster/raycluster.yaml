# A KubeRay cluster (1.6 or later) that scales from no GPU nodes to eight. docs/guides/clusters.md has the
# steps, among them the two secrets. Put your registry in place of REGISTRY.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: swag-dist
spec:
  rayVersion: "2.61.0"
  # The operator then gives the token to the containers that it adds, and uses it itself.
  authOptions: {mode: token, secretName: swag-dist-token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # the head runs drivers, not workers
    template:
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 1000}
        containers:
          - name: head
            image: REGISTRY/swag-dist:cuda
            env: [{name: NVIDIA_VISIBLE_DEVICES, value: void}]  # should it land on a GPU node
            envFrom: [{secretRef: {name: swag-dist}}]
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000}
          tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
          containers:
            - name: worker
              image: REGISTRY/swag-dist:cuda
              envFrom: [{secretRef: {name: swag-dist}}]
              resources:
                limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
