# One machine, for trying things out: see docs/guides/deployment.md. Secrets come from .env.
name: outbox

x-app: &app
  build: .
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges:true]
  extra_hosts: [host.docker.internal:host-gateway]
  # Longer than OUTBOX_SHUTDOWN_TIMEOUT, so that running deliveries can finish.
  stop_grace_period: 35s
  depends_on:
    mongo: {condition: service_healthy}
    redis: {condition: service_healthy}

x-servers: &servers
  OUTBOX_MONGO_URL: mongodb://mongo:27017/outbox?replicaSet=rs0
  OUTBOX_BROKER_URL: redis://redis:6379/0

x-endpoints: &endpoints
  OUTBOX_SECRET_KEY: ${OUTBOX_SECRET_KEY:?put 32 or more random characters in .env}
  OUTBOX_ALLOW_NETWORKS: ${OUTBOX_ALLOW_NETWORKS:-}

x-checks: &checks
  interval: 30s
  timeout: 20s
  start_period: 60s
  start_interval: 3s

services:
  mongo:
    image: mongo:8.0
    user: mongodb
    environment:
      # Turns off the allocator's per-CPU caches, with which MongoDB 8 crashes or refuses to start
      # on Linux 6.19 to 7.0.13 (SERVER-121912).
      GLIBC_TUNABLES: glibc.pthread.rseq=1
    command: [mongod, --replSet, rs0, --bind_ip_all]
    restart: unless-stopped
    ports: ["127.0.0.1:${MONGO_PORT:-27017}:27017"]
    volumes: [mongo-data:/data/db]
    healthcheck:
      <<: *checks
      # The first check forms the replica set.
      test:
        - CMD
        - mongosh
        - --quiet
        - --eval
        - >-
          try { rs.status() }
          catch (error) { rs.initiate({_id: "rs0", members: [{_id: 0, host: "mongo:27017"}]}) };
          quit(db.hello().isWritablePrimary ? 0 : 1)

  redis:
    image: redis:8
    user: redis
    command: [redis-server, --save, ""]
    restart: unless-stopped
    healthcheck:
      <<: *checks
      test: [CMD, redis-cli, -e, ping]

  worker:
    <<: *app
    command: [celery, -A, outbox, worker]
    deploy: {replicas: 2}
    environment:
      <<: [*servers, *endpoints]
    healthcheck:
      <<: *checks
      test: [CMD-SHELL, 'celery -A outbox inspect ping --timeout 10 -d "celery@$$(hostname)"']

  beat:
    <<: *app
    command: [celery, -A, outbox, beat]
    environment: *servers
    healthcheck:
      <<: *checks
      # Its ticks reach a worker.
      test:
        - CMD
        - python
        - -c
        - >-
          from outbox.ops.health import check_health;
          from outbox.settings import load_settings;
          from outbox.store import Store;
          settings = load_settings();
          exit(not check_health(Store.connect(settings), settings).beat)

  flower:
    <<: *app
    command: [celery, -A, outbox, flower]
    ports: ["127.0.0.1:${FLOWER_HOST_PORT:-5555}:5555"]
    environment:
      <<: *servers
      FLOWER_ADDRESS: 0.0.0.0
      FLOWER_PORT: "5555"
      FLOWER_BASIC_AUTH: admin:${FLOWER_PASSWORD:?put a password for Flower in .env}
    healthcheck:
      <<: *checks
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:5555/healthcheck")

  serve:
    <<: *app
    command: [outbox, serve, --host, 0.0.0.0, --port, "8000"]
    ports: ["127.0.0.1:${API_PORT:-8000}:8000"]
    environment:
      <<: [*servers, *endpoints]
      OUTBOX_API_TOKEN: ${OUTBOX_API_TOKEN:?put a random token in .env}
    healthcheck:
      <<: *checks
      test:
        - CMD
        - python
        - -c
        - from urllib.request import urlopen; urlopen("http://127.0.0.1:8000/healthz")

volumes:
  mongo-data:
