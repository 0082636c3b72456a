apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: syncpolicies.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  group: kubetether.io
  scope: Namespaced
  names:
    kind: SyncPolicy
    listKind: SyncPolicyList
    plural: syncpolicies
    singular: syncpolicy
    categories: [kubetether]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Objects, type: integer, jsonPath: .status.objects}
        - {name: Nodes, type: integer, jsonPath: .status.nodes}
        - {name: In-Sync, type: integer, jsonPath: .status.nodesInSync}
        - {name: Synced, type: string, jsonPath: '.status.conditions[?(@.type=="Synced")].status'}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Synced")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Lagging, type: string, jsonPath: .status.laggingNodes, priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: Keeps objects from its own namespace on the edge nodes that it selects.
          required: [spec]
          properties:
            apiVersion:
              type: string
            kind:
              type: string
            metadata:
              type: object
            spec:
              type: object
              description: Which objects go to which nodes.
              required: [nodeSelector, resources]
              properties:
                nodeSelector:
                  type: object
                  description: The edge nodes that get the objects. An empty selector means all of them.
                  x-kubernetes-map-type: atomic
                  properties:
                    matchLabels:
                      type: object
                      description: Labels that must all be present, with these values.
                      maxProperties: 100
                      x-kubernetes-validations:
                        - rule: self.all(k, k.matches('^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                          message: every key must be a valid label key
                      additionalProperties:
                        type: string
                        pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$'
                    matchExpressions:
                      type: array
                      description: Label requirements that must all be met.
                      maxItems: 100
                      items:
                        type: object
                        required: [key, operator]
                        x-kubernetes-validations:
                          - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                            message: In and NotIn need values, and Exists and DoesNotExist take none
                        properties:
                          key:
                            type: string
                            description: The label key.
                            maxLength: 317
                            pattern: '^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'
                          operator:
                            type: string
                            description: How the label is compared with the values.
                            enum: [In, NotIn, Exists, DoesNotExist]
                          values:
                            type: array
                            description: The values for In and NotIn.
                            items:
                              type: string
                              maxLength: 63
                              pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$'
                resources:
                  type: array
                  description: An object is sent if any entry selects it.
                  maxItems: 100
                  items:
                    type: object
                    description: Objects of one kind that pass every filter given. With no filter, all of them.
                    required: [apiVersion, kind]
                    x-kubernetes-validations:
                      - rule: "!has(self.deviceStatus) || !self.deviceStatus || has(self.nodeField)"
                        message: deviceStatus needs nodeField, which names the node that owns the status
                      - rule: >-
                          !has(self.deviceStatus) || !self.deviceStatus || !has(self.nodeField)
                          || !self.nodeField.matches('^[.]?status([.[]|$)')
                        message: with deviceStatus, nodeField cannot be in the status, which the node writes
                      - rule: "!has(self.statusIntervalSeconds) || (has(self.deviceStatus) && self.deviceStatus)"
                        message: statusIntervalSeconds needs deviceStatus
                    properties:
                      apiVersion:
                        type: string
                        description: Such as v1 or apps/v1.
                        maxLength: 317
                        pattern: '^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[a-z0-9]([-a-z0-9]*[a-z0-9])?$'
                      kind:
                        type: string
                        description: Such as ConfigMap. A custom kind may be installed later.
                        pattern: '^[A-Za-z][-A-Za-z0-9]{0,62}$'
                      nodeField:
                        type: string
                        description: >-
                          A field such as spec.nodeName or metadata.labels['example.com/node']. Each object then
                          goes only to the node that the field names, if the policy selects that node.
                        maxLength: 400
                        pattern: '^\.?[-\w]+(\.[-\w]+)*(\[''[^'']+''\])?$'
                      deviceStatus:
                        type: boolean
                        description: >-
                          Whether the node that nodeField names owns the object's status. Only for a custom resource
                          with the status subresource.
                      statusIntervalSeconds:
                        type: integer
                        description: The shortest time between two statuses of one object on the link. 30 by default.
                        minimum: 1
                        maximum: 86400
                      names:
                        type: array
                        description: Only objects with one of these names.
                        minItems: 1
                        items:
                          type: string
                          minLength: 1
                      selector:
                        type: object
                        description: Only objects with these labels.
                        x-kubernetes-map-type: atomic
                        properties:
                          matchLabels:
                            type: object
                            description: Labels that must all be present, with these values.
                            maxProperties: 100
                            x-kubernetes-validations:
                              - rule: self.all(k, k.matches('^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'))
                                message: every key must be a valid label key
                            additionalProperties:
                              type: string
                              pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$'
                          matchExpressions:
                            type: array
                            description: Label requirements that must all be met.
                            maxItems: 100
                            items:
                              type: object
                              required: [key, operator]
                              x-kubernetes-validations:
                                - rule: (self.operator in ['In', 'NotIn']) == (has(self.values) && size(self.values) > 0)
                                  message: In and NotIn need values, and Exists and DoesNotExist take none
                              properties:
                                key:
                                  type: string
                                  description: The label key.
                                  maxLength: 317
                                  pattern: '^([a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?$'
                                operator:
                                  type: string
                                  description: How the label is compared with the values.
                                  enum: [In, NotIn, Exists, DoesNotExist]
                                values:
                                  type: array
                                  description: The values for In and NotIn.
                                  items:
                                    type: string
                                    maxLength: 63
                                    pattern: '^([A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?)?$'
                receipts:
                  type: boolean
                  description: >-
                    Whether to keep a receipt (an ObjectSync) for each object on each node. Turn it off for a very
                    large fleet; the counts in the status remain.
                  default: true
            status:
              type: object
              description: The sync progress of the selected nodes.
              # The default until cloudcore writes the status, so that an object never looks done before then.
              default:
                observedGeneration: 0
                conditions:
                  - &unseen
                    type: Synced
                    status: Unknown
                    reason: Pending
                    message: cloudcore has not reported on this object yet
                    lastTransitionTime: "1970-01-01T00:00:00Z"
                  - {<<: *unseen, type: Ready}
                  - {<<: *unseen, type: Reconciling, status: "True"}
                  - {<<: *unseen, type: Stalled, status: "False"}
              properties:
                observedGeneration:
                  type: integer
                  format: int64
                  description: The generation of the spec that this status describes.
                digests:
                  type: object
                  description: >-
                    Hashes of the nodes, of each kind's object versions, and of the values that templates use,
                    that this status was computed from. `cloudcore wait` compares them with the cluster.
                  additionalProperties:
                    type: string
                objects:
                  type: integer
                  description: How many objects are selected.
                nodes:
                  type: integer
                  description: How many nodes are selected.
                nodesInSync:
                  type: integer
                  description: How many of them have the latest version of every object on disk.
                laggingNodes:
                  type: array
                  description: The nodes that are not in sync. A long list is truncated.
                  items:
                    type: string
                appliedResources:
                  type: array
                  description: >-
                    The entries that have put objects on the nodes. What they sent stays there, frozen, while
                    an edit names a kind that cannot be resolved.
                  items:
                    type: object
                    description: An entry as in spec.resources, with its kind resolved to the exact name.
                    x-kubernetes-preserve-unknown-fields: true
                awaitedResources:
                  type: array
                  description: Entries whose kind cannot be resolved and that replaced no other, so they freeze nothing.
                  items:
                    type: object
                    description: An entry as in spec.resources.
                    x-kubernetes-preserve-unknown-fields: true
                conditions:
                  type: array
                  description: >-
                    Synced is True when every node is in sync. Otherwise it says what blocks the sync. Of Ready,
                    Reconciling and Stalled, one is True. DeviceStatusAccepted is False while a status that a node owns
                    cannot be written.
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type:
                        type: string
                        description: The type of the condition.
                      status:
                        type: string
                        description: Whether the condition is true.
                        enum: ["True", "False", Unknown]
                      reason:
                        type: string
                        description: A machine-readable reason.
                      message:
                        type: string
                        description: A human-readable explanation.
                        maxLength: 32768
                      lastTransitionTime:
                        type: string
                        format: date-time
                        description: When the status last changed.
                      observedGeneration:
                        type: integer
                        format: int64
                        description: The generation of the spec that it describes.
