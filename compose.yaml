# Throwaway servers for trying the backends: docker compose up
#
#   export WORKFLOW_POSTGRES_URL=postgresql://postgres:postgres@127.0.0.1:5432/postgres
#   export WORKFLOW_MONGODB_URI=mongodb://127.0.0.1:27017
#   export WORKFLOW_REDIS_URI=redis://127.0.0.1:6379
#   export WORKFLOW_TURSO_DATABASE_URL="http://127.0.0.1:8080?close=0"
#   export WORKFLOW_TARGET_WORLD=postgres    # needed when several of the URLs are set
services:
  postgres:
    image: postgres:18
    environment:
      POSTGRES_PASSWORD: postgres
    ports: ["127.0.0.1:5432:5432"]
  mongodb:
    image: mongo:8
    ports: ["127.0.0.1:27017:27017"]
  redis:
    image: redis:8
    command: --appendonly yes --appendfsync always --maxmemory-policy noeviction
    ports: ["127.0.0.1:6379:6379"]
  turso:
    image: node:22
    command: npx --yes turso@0.6.0 /tmp/world.db --sync-server 0.0.0.0:8080
    ports: ["127.0.0.1:8080:8080"]
