# Two replicas on PostgreSQL, behind Caddy. See docs/deployment.md.
name: authz

services:
  proxy:
    image: caddy:2
    restart: unless-stopped
    environment:
      DOMAIN: ${DOMAIN:?Set DOMAIN in .env, such as auth.example.com}
    ports: ["80:80", "443:443"]
    volumes:
      - ./Caddyfile:/etc/caddy/Caddyfile:ro
      - certificates:/data
    networks:
      public:
      front:
        ipv4_address: 172.29.40.2

  authz:
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    restart: unless-stopped
    deploy:
      replicas: 2
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 20s
    environment:
      AUTHZ_CONFIG: /etc/authz/authz.toml
      AUTHZ_ISSUER: https://${DOMAIN}
      AUTHZ_DATABASE: postgresql://authz@database/authz
      PGPASSWORD: ${DATABASE_PASSWORD:?Set DATABASE_PASSWORD in .env}
      AUTHZ_MASTER_KEY: ${MASTER_KEY:?Set MASTER_KEY in .env}
      AUTHZ_SERVER__TRUSTED_PROXIES: '["172.29.40.2"]'
    # Mount the directory, because a file mount misses edits that replace authz.toml by rename.
    volumes:
      - ./settings:/etc/authz:ro
    networks: [front, storage]
    depends_on:
      database:
        condition: service_healthy

  database:
    image: postgres:17
    restart: unless-stopped
    environment:
      POSTGRES_USER: authz
      POSTGRES_PASSWORD: ${DATABASE_PASSWORD}
    volumes:
      - database:/var/lib/postgresql/data
    networks: [storage]
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=authz]
      interval: 2s
      retries: 30

networks:
  public:
  front:
    ipam:
      config:
        - subnet: 172.29.40.0/24
          # Excludes the proxy's trusted IP address, so that no other container is assigned it.
          ip_range: 172.29.40.128/25
  storage:
    internal: true

volumes:
  certificates:
  database:
