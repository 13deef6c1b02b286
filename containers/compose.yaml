# A trial on one machine: a coordinator, three sites and a referee, each of its own organisation.
# docs/containers.md has the commands. Each volume holds one organisation's keys.
name: secagg-trial

x-party: &party
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-build: &build
  context: ..
  dockerfile: containers/Containerfile

x-site: &site
  <<: *party
  build: { <<: *build, args: [ROLE=site, PIP_EXTRA_INDEX_URL] }

services:
  coordinator:
    <<: *party
    build: { <<: *build, args: [ROLE=coordinator, PIP_EXTRA_INDEX_URL] }
    command: host --name hub --address coordinator:9092 --referee referee:9460 --page 0.0.0.0:9470
    volumes: ["hub:/var/lib/secagg"]
    ports: ["127.0.0.1:9470:9470"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 9470))"]
      interval: 5s
      start_period: 120s
  north:
    <<: *site
    command: join ${INVITATION:-} --name north
    volumes: ["north:/var/lib/secagg"]
  east:
    <<: *site
    command: join ${INVITATION:-} --name east
    volumes: ["east:/var/lib/secagg"]
  south:
    <<: *site
    command: join ${INVITATION:-} --name south
    volumes: ["south:/var/lib/secagg"]
  referee:
    <<: *party
    build: { <<: *build, args: [ROLE=referee] }
    command: join ${INVITATION:-} --name umpire --referee 0.0.0.0:9460
    volumes: ["umpire:/var/lib/secagg"]

volumes: { hub: {}, north: {}, east: {}, south: {}, umpire: {} }
