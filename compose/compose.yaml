# For development: the password is public, and the issuer gives anyone a token. Every port is on loopback.
name: user-activity

x-database: &database
  UA_DATABASE_URL: postgresql://postgres:development@postgres/postgres
  OTEL_EXPORTER_OTLP_ENDPOINT: ${OTEL_EXPORTER_OTLP_ENDPOINT:-}

x-kafka: &kafka
  <<: *database
  UA_KAFKA_BOOTSTRAP_SERVERS: kafka:19092

x-build: &build
  context: ..
  dockerfile: compose/Dockerfile

x-process: &process
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  stop_grace_period: 30s
  depends_on:
    migrate: {condition: service_completed_successfully}

services:
  consumer:
    <<: *process
    build: {<<: *build, target: consumer}
    environment: *kafka
    ports: ["127.0.0.1:8081:8081"]

  relay:
    <<: *process
    build: {<<: *build, target: relay}
    environment: *kafka
    ports: ["127.0.0.1:8082:8082"]

  api:
    <<: *process
    build: {<<: *build, target: api}
    environment:
      <<: *database
      UA_JWT_ISSUER: http://issuer:8090
      UA_JWT_AUDIENCE: user-activity
      UA_JWT_ALLOWED_CLIENTS: favorites
    ports: ["127.0.0.1:8080:8080"]

  tracker:
    <<: *process
    profiles: [sessions]
    build: {<<: *build, target: tracker}
    environment:
      <<: *database
      UA_USER_JWT_ISSUER: http://issuer:8090
      UA_USER_JWT_AUDIENCE: user-activity
      UA_CORS_ORIGINS: ${UA_CORS_ORIGINS:-}
      UA_METRICS_PORT: 8085
    ports: ["127.0.0.1:8083:8083"]

  closer:
    <<: *process
    profiles: [sessions]
    build: {<<: *build, target: closer}
    environment: *database
    ports: ["127.0.0.1:8084:8084"]

  migrate:
    <<: *process
    build: {<<: *build, target: consumer}
    environment: *kafka
    # The last step stands in for the identity service, which owns the sign-in topic.
    entrypoint: [sh, -c, "user-activity migrate && user-activity topics create && python -m scripts.stack.identity"]
    healthcheck: {disable: true}
    restart: "no"
    depends_on:
      postgres: {condition: service_healthy}
      kafka: {condition: service_healthy}

  issuer:
    <<: *process
    build: {<<: *build, target: api}
    entrypoint: [python, -m, scripts.stack.issuer, 0.0.0.0, "8090", "http://issuer:8090"]
    healthcheck: {disable: true}
    stop_signal: SIGINT
    depends_on: {}
    ports: ["127.0.0.1:8090:8090"]

  postgres:
    image: postgres:18
    environment: {POSTGRES_PASSWORD: development}
    healthcheck: {test: [CMD, pg_isready, -h, 127.0.0.1, -U, postgres], interval: 2s, retries: 30}
    # From version 18, the data directory is /var/lib/postgresql/18/docker, under the image's volume.
    volumes: ["postgres:/var/lib/postgresql"]
    ports: ["127.0.0.1:5432:5432"]

  kafka:
    image: apache/kafka:4.3.1
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:19092,HOST://:9092,CONTROLLER://:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR: 1
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 10s
      retries: 12
    volumes: ["kafka:/var/lib/kafka/data"]
    ports: ["127.0.0.1:9092:9092"]

  prometheus:
    profiles: [observe]
    image: prom/prometheus:v3.5.0
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yaml:/etc/prometheus/alerts.yaml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    profiles: [observe]
    image: grafana/grafana:12.1.0
    environment: {GF_AUTH_ANONYMOUS_ENABLED: "true"}
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/user-activity.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/user-activity.yaml:ro
      - ./dashboard.json:/etc/grafana/dashboards/dashboard.json:ro
    ports: ["127.0.0.1:3000:3000"]

  jaeger:
    profiles: [observe]
    image: jaegertracing/jaeger:2.15.0
    ports: ["127.0.0.1:16686:16686"]

volumes:
  postgres:
  kafka:
