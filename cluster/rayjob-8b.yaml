# SWAG on all weights of an 8B language model, sharded over 16 GPUs of 80 GB: the first row of the
# table in docs/guides/large-models.md. Image and secrets are as in raycluster.yaml. A gated model also needs
# HF_TOKEN in the secret swag-dist. Each worker keeps its part of the posterior on the node's disk while
# it evaluates, beside the hub's files.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: swag-dist-8b
spec:
  entrypoint: >-
    swag-dist train language-model data.source=s3://BUCKET/packed run.storage=s3://BUCKET/runs
    model.args.lora_rank=0 train.lr=1e-5 train.batch_size=64 train.precision=bf16
    train.activation_checkpointing=true evaluate.memory_mb=20000
    scaling.sharding=fsdp scaling.workers=16 scaling.device=cuda scaling.wait_seconds=1800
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
        maxReplicas: 2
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
                  limits: {cpu: "64", memory: 512Gi, ephemeral-storage: 400Gi, nvidia.com/gpu: "8"}
