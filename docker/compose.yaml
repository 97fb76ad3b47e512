# A Ray head, workers, MLflow on PostgreSQL and an S3 store, on one machine. See docs/guides/operations.md.
name: swag-dist

x-image: &image
  image: swag-dist:cpu
  build: {context: .., dockerfile: docker/Dockerfile}

x-s3: &s3
  AWS_ACCESS_KEY_ID: swag-dist
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET:?set it in docker/.env}
  AWS_DEFAULT_REGION: us-east-1
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_EC2_METADATA_DISABLED: "true"

x-ray: &ray
  <<: *image
  shm_size: 2gb
  environment:
    <<: *s3
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in docker/.env}
    MLFLOW_TRACKING_URI: http://mlflow:5000
    MLFLOW_TRACKING_USERNAME: admin
    MLFLOW_TRACKING_PASSWORD: ${MLFLOW_PASSWORD:?set it in docker/.env}

services:
  head:
    <<: *ray
    # The empty file keeps Ray from asking cloud metadata services where it is.
    command:
      - sh
      - -c
      - echo {} > ~/ray_bootstrap_config.yaml && exec ray start --head --num-cpus=0 --dashboard-host=0.0.0.0 --block
    ports: ["127.0.0.1:8265:8265"]
    depends_on:
      bucket: {condition: service_completed_successfully}

  worker:
    <<: *ray
    command: ray start --address=head:6379 --num-cpus=2 --block
    restart: on-failure
    deploy: {replicas: 2}
    depends_on: [head]

  mlflow:
    <<: *image
    command:
      - sh
      - -c
      - >-
        printf '[mlflow]\ndefault_permission = NO_PERMISSIONS\ndatabase_uri = %s\nadmin_username = admin\n'
        "$$MLFLOW_BACKEND_STORE_URI" > auth.ini &&
        exec mlflow server --app-name basic-auth --host 0.0.0.0 --workers 2
        --allowed-hosts mlflow:5000,localhost:5000,127.0.0.1:5000
        --artifacts-destination s3://swag-dist/mlflow
    environment:
      <<: *s3
      MLFLOW_BACKEND_STORE_URI: postgresql+psycopg2://mlflow:${POSTGRES_PASSWORD:?set it in docker/.env}@postgres/mlflow
      MLFLOW_AUTH_CONFIG_PATH: auth.ini
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_PASSWORD}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?set it in docker/.env}
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false"
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}

  postgres:
    image: postgres:17.2-bookworm
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD}
    healthcheck:
      test: pg_isready --host localhost --username mlflow
      interval: 2s
      retries: 30
    volumes: ["postgres:/var/lib/postgresql/data"]

  s3:
    image: chrislusf/seaweedfs:4.18
    # Only the S3 gateway, which checks these keys, listens beyond the container.
    command: server -s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -s3.ip.bind=0.0.0.0 -master.volumeSizeLimitMB=1024
    environment: *s3
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["s3:/data"]

  bucket:
    <<: *image
    command:
      - python
      - -c
      - |
        import os
        from pyarrow import fs
        endpoint = os.environ["AWS_ENDPOINT_URL"]  # which this constructor doesn't read by itself
        fs.S3FileSystem(endpoint_override=endpoint, allow_bucket_creation=True).create_dir("swag-dist")
    environment: *s3
    restart: on-failure
    depends_on: [s3]

volumes:
  postgres:
  s3:
