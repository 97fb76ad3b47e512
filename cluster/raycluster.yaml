# A KubeRay cluster of two 8-GPU nodes. Build docker/Dockerfile, set `image`, and create the secret:
#   kubectl create secret generic swag-dist --from-literal=RAY_AUTH_TOKEN=... \
#     --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=... \
#     --from-literal=MLFLOW_TRACKING_URI=...
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: swag-dist
spec:
  rayVersion: "2.61.0"
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # the head runs drivers, not workers
    template:
      spec:
        securityContext: {runAsNonRoot: true, runAsUser: 1000}
        containers:
          - name: head
            image: swag-dist:cuda
            envFrom: [{secretRef: {name: swag-dist}}]
            resources:
              limits: {cpu: "4", memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 1
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: worker
              image: swag-dist:cuda
              envFrom: [{secretRef: {name: swag-dist}}]
              resources:
                limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
