apiVersion: v2
name: kubetether
description: cloudcore, which keeps Kubernetes objects and images in sync on edge devices, and its MQTT broker
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [edge, mqtt, sync]
