# Servers to try lock-any against. The tests and benchmarks start their own, and do not need this.
#
#   docker compose up -d                      zk://127.0.0.1  redis://127.0.0.1  etcd://127.0.0.1
#                                             postgres://app:secret@127.0.0.1/shop
#                                             mysql://app:secret@127.0.0.1/shop
#   docker compose --profile pooler up -d     also postgres://app:secret@127.0.0.1:6432/shop
#   docker compose --profile ensemble up -d   also zk://127.0.0.1:2182,127.0.0.1:2183,127.0.0.1:2184

x-healthy: &healthy
  interval: 2s
  timeout: 5s
  retries: 30

x-zookeeper: &zookeeper
  image: zookeeper:3.9.3
  healthcheck:
    <<: *healthy
    test: [CMD, zkServer.sh, status]

x-ensemble: &ensemble
  ZOO_SERVERS: >-
    server.1=zookeeper-1:2888:3888;2181
    server.2=zookeeper-2:2888:3888;2181
    server.3=zookeeper-3:2888:3888;2181

services:
  zookeeper:
    <<: *zookeeper
    ports: ["127.0.0.1:2181:2181"]

  redis:
    image: redis:7.4.2
    command: [redis-server, --maxmemory-policy, noeviction, --appendonly, "yes"]
    ports: ["127.0.0.1:6379:6379"]
    healthcheck:
      <<: *healthy
      test: [CMD, redis-cli, ping]

  etcd:
    image: gcr.io/etcd-development/etcd:v3.5.21
    command:
      - etcd
      - --data-dir=/etcd-data
      - --listen-client-urls=http://0.0.0.0:2379
      - --advertise-client-urls=http://127.0.0.1:2379
      - --auto-compaction-retention=10m
    ports: ["127.0.0.1:2379:2379"]
    healthcheck:
      <<: *healthy
      test: [CMD, etcdctl, endpoint, health]

  postgres:
    image: postgres:17
    environment: { POSTGRES_USER: app, POSTGRES_PASSWORD: secret, POSTGRES_DB: shop }
    ports: ["127.0.0.1:5432:5432"]
    healthcheck:
      <<: *healthy
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, app, -d, shop]

  pgbouncer:
    image: edoburu/pgbouncer:latest
    profiles: [pooler]
    environment:
      DATABASE_URL: postgres://app:secret@postgres/shop
      AUTH_TYPE: scram-sha-256
      POOL_MODE: transaction
    ports: ["127.0.0.1:6432:5432"]
    depends_on: [postgres]

  mysql:
    image: mysql:8.4
    environment: { MYSQL_USER: app, MYSQL_PASSWORD: secret, MYSQL_DATABASE: shop, MYSQL_RANDOM_ROOT_PASSWORD: "yes" }
    ports: ["127.0.0.1:3306:3306"]
    healthcheck:
      <<: *healthy
      test: [CMD, mysqladmin, ping, -h, 127.0.0.1]

  zookeeper-1:
    <<: *zookeeper
    profiles: [ensemble]
    environment: { <<: *ensemble, ZOO_MY_ID: 1 }
    ports: ["127.0.0.1:2182:2181"]

  zookeeper-2:
    <<: *zookeeper
    profiles: [ensemble]
    environment: { <<: *ensemble, ZOO_MY_ID: 2 }
    ports: ["127.0.0.1:2183:2181"]

  zookeeper-3:
    <<: *zookeeper
    profiles: [ensemble]
    environment: { <<: *ensemble, ZOO_MY_ID: 3 }
    ports: ["127.0.0.1:2184:2181"]
