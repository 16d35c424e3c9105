# docker compose up --build --scale worker=3
x-app: &app
  build: { context: ., dockerfile: worker/Dockerfile }
  environment:
    REDIS_URL: redis://redis:6379/0
    VENDOR_URL: http://vendor:8080
  restart: unless-stopped

services:
  redis:
    image: redis:7-alpine
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    volumes: [redis:/data]
    ports: ["127.0.0.1:6379:6379"]
    restart: unless-stopped
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 5s

  vendor:
    <<: *app
    command: [python, -m, worker.vendor, --host, 0.0.0.0]
    init: true
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:8080')"]
      interval: 5s

  worker:
    <<: *app
    depends_on:
      redis: { condition: service_healthy }
      vendor: { condition: service_healthy }
    stop_grace_period: 1m
    healthcheck:
      test: [CMD-SHELL, celery -A worker.app inspect ping --timeout 5 --destination celery@$$(hostname)]
      interval: 30s
      timeout: 15s
      start_period: 15s

  metrics:
    <<: *app
    command: [celery, -A, worker.app, governor, metrics, --host, 0.0.0.0]
    init: true
    ports: ["127.0.0.1:9809:9809"]
    depends_on:
      redis: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "from urllib.request import urlopen; urlopen('http://127.0.0.1:9809/metrics')"]
      interval: 15s

  # GOVERNOR_DASHBOARD_PASSWORD=... docker compose --profile dashboard up
  dashboard:
    <<: *app
    profiles: [dashboard]
    command: [celery, -A, worker.app, governor, dashboard, --host, 0.0.0.0]
    environment:
      REDIS_URL: redis://redis:6379/0
      GOVERNOR_DASHBOARD_PASSWORD: ${GOVERNOR_DASHBOARD_PASSWORD:-} # it does not start without one
    init: true
    ports: ["127.0.0.1:9810:9810"]
    depends_on:
      redis: { condition: service_healthy }
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9810)).close()"]
      interval: 15s

volumes:
  redis:
