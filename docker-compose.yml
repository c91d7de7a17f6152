# docker compose up          one server, at http://127.0.0.1:8000
# docker compose up proxy    read-only replicas behind nginx, at http://127.0.0.1:8080
# Variables come from the shell or from a file .env beside this one. docs/deployment.md lists them.

x-hardened: &hardened
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped

x-server: &server
  <<: *hardened
  build:
    context: .
    target: ${TARGET:-server}
  # Whoever owns index_data/, so that galleries can be written from inside and from outside.
  user: ${RUN_AS:-1000:1000}
  init: true
  # Searches need no key. Writes need NEARKIN_API_KEY or, without it, the generated key in the log.
  command: [serve, --allow-anonymous]
  environment:
    # Every gallery in the root is served. Those in NEARKIN_PATH cannot be dropped, and the first is the default.
    NEARKIN_ROOT: index_data
    NEARKIN_PATH: ${NEARKIN_PATH-index_data/sample}
    NEARKIN_API_KEY:
    NEARKIN_ALLOW_HOST:
    NEARKIN_CORS_ORIGIN:
    NEARKIN_WORKERS:
    HF_HOME: /srv/index_data/.models
  # Requests in flight get 60 seconds to finish.
  stop_grace_period: 70s

services:
  nearkin:
    <<: *server
    ports: ["127.0.0.1:${PORT:-8000}:8000"]
    volumes: ["./index_data:/srv/index_data"]

  replica:
    <<: *server
    profiles: [replicas]
    volumes: ["./index_data:/srv/index_data:ro"]
    deploy:
      replicas: ${REPLICAS:-2}

  proxy:
    <<: *hardened
    profiles: [replicas]
    image: nginx:stable-alpine
    user: nginx
    entrypoint: [nginx, -p, /tmp, -e, stderr, -c, /etc/nearkin/nginx.conf]
    ports: ["127.0.0.1:${PROXY_PORT:-8080}:8080"]
    volumes: ["./deploy/nginx.conf:/etc/nearkin/nginx.conf:ro"]
    depends_on:
      # nginx looks the replicas up once, so it restarts when they are recreated.
      replica: { condition: service_healthy, restart: true }
