# docker compose -f deploy/compose.yaml up --build
# Every port is published on loopback only. Inside a container, a listener must bind all addresses.

x-volstream: &volstream
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    kafka: {condition: service_healthy}
    redis: {condition: service_healthy}
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9464/readyz')"]
    interval: 15s
    start_period: 60s

x-settings: &settings
  VOLSTREAM_KAFKA: kafka:19092
  VOLSTREAM_REDIS: redis://redis:6379
  VOLSTREAM_METRICS_HOST: 0.0.0.0
  VOLSTREAM_METRICS_PORT: "9464"
  VOLSTREAM_JSON_LOGS: "true"

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://0.0.0.0:19092,HOST://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:19092", --list]
      interval: 20s
      timeout: 20s
      retries: 10

  redis:
    image: redis:8.12
    restart: unless-stopped
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction]
    ports: ["127.0.0.1:6379:6379"]
    volumes: ["redis:/data"]
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 5s
      retries: 20

  producer:
    <<: *volstream
    command: produce live ${SYMBOLS:-SPX}
    environment:
      <<: *settings
      # With no value here, each is taken from your shell if it is set there.
      VOLSTREAM_SOURCE:
      MASSIVE_API_KEY:
      TRADIER_TOKEN:
      ORATS_TOKEN:

  worker:
    <<: *volstream
    command: consume --to-kafka --archive /archive
    environment: *settings
    volumes: ["archive:/archive"]
    stop_grace_period: 60s
    deploy: {replicas: 2}

  books:
    <<: *volstream
    profiles: [books]
    command: books /books/books.csv --archive /archive
    environment: *settings
    # Mount the directory, because a bind-mounted file is not updated when an editor replaces it.
    volumes: ["./books:/books:ro", "archive:/archive"]
    stop_grace_period: 60s

  bridge:
    <<: *volstream
    profiles: [bridge]
    command: produce kafka --from-topic ${FROM_TOPIC:-trades} --fields ${FIELDS:-symbol=ric,time=ts,price=px}
    environment:
      <<: *settings
      VOLSTREAM_FROM_KAFKA:
      VOLSTREAM_FROM_KAFKA_USERNAME:
      VOLSTREAM_FROM_KAFKA_PASSWORD:
      VOLSTREAM_FROM_KAFKA_SASL_MECHANISM:
      VOLSTREAM_SCHEMA_REGISTRY:
      VOLSTREAM_SYMBOL_MAP:

  monitor:
    <<: *volstream
    command: monitor --host 0.0.0.0 --port 8050
    environment:
      <<: *settings
      VOLSTREAM_WEBHOOK:
      XDG_STATE_HOME: /archive/.state  # the alerts that it has sent
    volumes: ["archive:/archive"]
    ports: ["127.0.0.1:8050:8050"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8050/readyz')"]
      interval: 15s

  prometheus:
    image: prom/prometheus:v3.13.5
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]

  grafana:
    image: grafana/grafana:13.4.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      # Anonymous read-only access, and no administrator account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/volstream.json
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/volstream.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/volstream.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/volstream.json:ro

volumes:
  kafka:
  redis:
  archive:
  prometheus:
