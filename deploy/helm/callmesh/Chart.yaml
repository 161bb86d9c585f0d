apiVersion: v2
name: callmesh
description: callmesh workers and their gateway, on a Kafka that you run
version: 0.3.0
appVersion: 0.3.0
