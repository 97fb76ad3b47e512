# One job on a cluster of its own, which ends with it. Image and secret are as in raycluster.yaml.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: swag-dist-train
spec:
  entrypoint: >-
    swag-dist train cifar100-wideresnet28x10 data.source=s3://my-bucket/cifar100 data.validation=null
    run.storage=s3://my-bucket/runs scaling.workers=16 scaling.min_workers=8 swag.chains=8
    scaling.device=cuda
  backoffLimit: 3  # the same command resumes
  shutdownAfterJobFinishes: true
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: swag-dist:cuda
          envFrom: [{secretRef: {name: swag-dist}}]
  rayClusterSpec:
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
