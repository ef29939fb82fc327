# docker compose -f docker-compose.yml -f ops/compose.gpu.yml up
services:
  worker: &with-gpu
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
  sample-worker: *with-gpu
