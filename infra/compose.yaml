# MLflow on PostgreSQL, S3 storage and a Ray head, on one host. The passwords come from infra/.env: see docs/infra.md.
name: actorlab

x-s3-keys: &s3-keys
  AWS_ACCESS_KEY_ID: actorlab
  AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?set it in infra/.env}

x-s3-client: &s3-client
  <<: *s3-keys
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_DEFAULT_REGION: us-east-1

x-actorlab: &actorlab
  image: actorlab
  pull_policy: never # it is built here, and a registry's image of that name is a stranger's
  init: true

x-health-timing: &health-timing
  interval: 10s
  start_period: 2m

services:
  postgres:
    image: postgres:18
    restart: unless-stopped
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env}
    volumes: [postgres:/var/lib/postgresql]
    healthcheck:
      <<: *health-timing
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]

  s3:
    image: chrislusf/seaweedfs:4.18
    restart: unless-stopped
    command:
      - server
      - -dir=/data
      # The master, volume and filer servers ask for no key, so they stay on the container's own loopback.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=1024
      - -volume.max=0 # as many as the disk holds
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.iam=false
      - -s3.port.iceberg=0
    environment: *s3-keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: [s3:/data]
    healthcheck:
      <<: *health-timing
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

  bucket:
    <<: *actorlab
    command:
      - python
      - -c
      - |
        import boto3
        bucket = boto3.resource("s3").Bucket("actorlab")
        if not bucket.creation_date:
            bucket.create()
    environment: *s3-client
    depends_on:
      s3: {condition: service_healthy}

  mlflow:
    <<: *actorlab
    restart: unless-stopped
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --allowed-hosts=mlflow:5000,localhost:*,127.0.0.1:*
      - --backend-store-uri=postgresql+psycopg2://mlflow@postgres/mlflow
      - --artifacts-destination=s3://actorlab/mlflow
    environment:
      <<: *s3-client
      PGPASSWORD: ${POSTGRES_PASSWORD:?set it in infra/.env} # not in the URI, which process lists and errors show
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false" # background workers for features that actorlab does not use
    ports: ["127.0.0.1:5000:5000"]
    depends_on:
      postgres: {condition: service_healthy}
      bucket: {condition: service_completed_successfully}
    healthcheck:
      <<: *health-timing
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:5000/health"]

  ray:
    <<: *actorlab
    restart: unless-stopped
    command: [ray, start, --head, --block, --dashboard-host=0.0.0.0]
    environment:
      <<: *s3-client
      RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it in infra/.env}
      ACTORLAB_STORAGE: s3://actorlab/storage
      ACTORLAB_CACHE_GB: ${ACTORLAB_CACHE_GB:-200}
      MLFLOW_TRACKING_URI: http://mlflow:5000
    ports: ["127.0.0.1:8265:8265"]
    volumes: [cache:/home/ubuntu/.cache]
    shm_size: ${SHM_SIZE:-32gb} # for Ray's object store; Docker's default is 64 MB
    ulimits: {nofile: 65536}
    depends_on:
      mlflow: {condition: service_healthy}
    healthcheck:
      <<: *health-timing
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8265/api/gcs_healthz"]

volumes:
  postgres:
  s3:
  cache:
