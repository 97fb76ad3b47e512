# Serves a registered model, and follows its alias. Image and secrets are as in raycluster.yaml.
# The secret swag-dist must also hold SWAG_DIST_TOKEN, which clients send, and MLFLOW_TRACKING_URI.
# KubeRay makes the service swag-dist-serve-svc, on port 8000.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: swag-dist
spec:
  serveConfigV2: |
    applications:
      - name: model
        import_path: swag_dist.runtime.serve:application
        route_prefix: /
        args: {run: "models:/NAME@champion", replicas: 2}  # also method, device and trust_code
        deployments:
          - {name: Ingress, num_replicas: 2}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: swag-dist-token}
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # so that no model runs here
      template:
        spec:
          securityContext: {runAsNonRoot: true, runAsUser: 1000}
          containers:
            - name: head
              image: REGISTRY/swag-dist:cpu
              envFrom: [{secretRef: {name: swag-dist}}]
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams:
          num-cpus: "1"  # so that each pod has one model
        template:
          spec:
            securityContext: {runAsNonRoot: true, runAsUser: 1000}
            containers:
              - name: worker
                image: REGISTRY/swag-dist:cpu
                envFrom: [{secretRef: {name: swag-dist}}]
                resources:
                  limits: {cpu: "2", memory: 4Gi}
