# One job on a cluster of its own, which ends with it. Image and secrets are as in raycluster.yaml.
# Each of the 8 chains has its batch of 128 on two GPUs, or on one while a node is missing.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: swag-dist-train
spec:
  entrypoint: >-
    swag-dist train cifar100-wideresnet28x10 data.source=s3://BUCKET/cifar100 data.validation=null
    run.storage=s3://BUCKET/runs swag.chains=8 swag.mode=independent
    scaling.workers=16 scaling.min_workers=8 scaling.device=cuda scaling.wait_seconds=1800
  backoffLimit: 3  # the same command resumes
  shutdownAfterJobFinishes: true
  rayClusterSpec:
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
