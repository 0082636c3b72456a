{{- $me := list . "cloudcore" }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [get, create, patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: [reliablesyncs.kubeedge.io]
    resources: [objectsyncs, clusterobjectsyncs]
    verbs: [list, watch, create, delete]
  - apiGroups: [reliablesyncs.kubeedge.io]
    resources: [objectsyncs/status, clusterobjectsyncs/status]
    verbs: [patch]
  - apiGroups: [kubetether.io]
    resources: [syncpolicies, clustersyncpolicies]
    verbs: [list, watch]
  - apiGroups: [kubetether.io]
    resources: [syncpolicies/status, clustersyncpolicies/status]
    verbs: [patch]
  - apiGroups: [operations.kubeedge.io]
    resources: [imageprepulljobs]
    verbs: [list, watch]
  - apiGroups: [operations.kubeedge.io]
    resources: [imageprepulljobs/status]
    verbs: [patch]
  {{- range .Values.syncedKinds }}
  - apiGroups: [{{ quote .apiGroup }}]
    resources: {{ toJson .resources }}
    verbs: [get, list, watch]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
{{ include "kubetether.binding" (list . "ClusterRole" "cloudcore") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
rules:
  # The CA, the join tokens, and the state of running jobs.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch, create, patch, delete]
  # For `kubectl exec ... cloudcore ca rotate`.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [kubetether-ca]
    verbs: [update]
  # The election. RBAC cannot limit a POST to a name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [cloudcore]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "kubetether.metadata" $me | nindent 2 }}
{{ include "kubetether.binding" (list . "Role" "cloudcore") }}
---
# The heartbeats of connected devices.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  namespace: kube-node-lease
  {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  namespace: kube-node-lease
  {{- include "kubetether.clusterMetadata" $me | nindent 2 }}
{{ include "kubetether.binding" (list . "Role" "cloudcore") }}
