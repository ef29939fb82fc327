# A whole stack for one machine. See docs/deployment.md.
services:
  kafka:
    image: apache/kafka:4.1.2
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: HOST://:9092,STACK://:19092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,STACK://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,STACK:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      # The worker creates the topics, each with the retention that it needs.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
    restart: unless-stopped

  worker:
    build: .
    image: streamer
    depends_on: [kafka]
    # Scaled workers share the volume: each takes a folder of its own in it.
    volumes: ["worker:/var/lib/streamer"]
    environment:
      STREAMER_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
      STREAMER_KAFKA__CONNECT_SECONDS: 120
      STREAMER_LLM__BACKEND: ${STREAMER_LLM__BACKEND:-local}
      STREAMER_LLM__BASE_URL:
      STREAMER_LLM__MODEL:
      STREAMER_REGISTRY__URL:
      OPENAI_API_KEY:
    stop_grace_period: 30s
    restart: unless-stopped

  traffic:
    image: streamer
    pull_policy: never
    depends_on: [worker]
    entrypoint: [python, /sample/traffic.py, /sample/pairs.tsv]
    volumes:
      - ./ops/traffic.py:/sample/traffic.py:ro
      - ./streamer/cli/demo/pairs.tsv:/sample/pairs.tsv:ro
    environment:
      STREAMER_KAFKA__BOOTSTRAP_SERVERS: kafka:19092
      EVENTS_PER_SECOND: ${EVENTS_PER_SECOND:-0.5}
    healthcheck:
      disable: true
    init: true
    restart: unless-stopped

  # Only with `--profile registry`. It keeps its schemas in memory.
  registry:
    image: apicurio/apicurio-registry-mem:2.3.1.Final
    profiles: [registry]
    ports: ["127.0.0.1:8081:8080"]
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./ops/prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./ops/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./ops/grafana/dashboards:/etc/grafana/dashboards:ro
    environment:
      # There is no account, and so no password: whoever can reach the port may look, and change nothing.
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/streamer.json
    restart: unless-stopped

volumes:
  kafka:
  worker:
  prometheus:
