apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: imageprepulljobs.operations.kubeedge.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  group: operations.kubeedge.io
  scope: Cluster
  names:
    kind: ImagePrePullJob
    listKind: ImagePrePullJobList
    plural: imageprepulljobs
    singular: imageprepulljob
    categories: [kubetether]
  # The versions share one schema, so the API server converts between them without a webhook or a loss.
  # Defaults are the controller's, so a job means the same under KubeEdge's CRD.
  versions:
    - name: v1alpha2
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns: &columns
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Done, type: string, jsonPath: .status.done}
        - {name: Failed, type: integer, jsonPath: .status.failed}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Reason, type: string, jsonPath: .status.reason, priority: 1}
        - {name: Status, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
      schema: &schema
        openAPIV3Schema:
          type: object
          description: Pulls images on edge nodes before they are needed, and reports the result for each.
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
              description: What to pull where. Only a continuous job applies an edit made after it has started.
              required: [imagePrePullTemplate]
              properties:
                imagePrePullTemplate:
                  type: object
                  description: The images, the nodes, and the concurrency and failure limits.
                  required: [images]
                  x-kubernetes-validations:
                    - rule: (has(self.nodeNames) && size(self.nodeNames) > 0) != has(self.labelSelector)
                      message: give exactly one of nodeNames and labelSelector
                  properties:
                    images:
                      type: array
                      description: Pulled in this order. One that fails does not stop the rest.
                      minItems: 1
                      maxItems: 100
                      items:
                        type: string
                        minLength: 1
                        maxLength: 512
                    nodeNames:
                      type: array
                      description: The nodes, by name. Give this or labelSelector.
                      items:
                        type: string
                        minLength: 1
                        maxLength: 253
                    labelSelector:
                      type: object
                      description: The edge nodes, by label. An empty selector means all. Give this or nodeNames.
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
                    checkItems:
                      type: array
                      description: >-
                        The resources that are checked for free capacity on a node before it pulls. If omitted, it is
                        disk. An empty list checks nothing.
                      items:
                        type: string
                        enum: [cpu, mem, disk]
                    concurrency:
                      type: integer
                      format: int32
                      description: How many nodes work at once. If omitted or 0, it is 1.
                      minimum: 0
                    failureTolerate:
                      type: string
                      description: >-
                        The share of the nodes that may fail without failing the job, as a decimal in a string. If
                        omitted or empty, it is "0.1".
                      maxLength: 64
                      pattern: '^(\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?)?$'
                    timeoutSeconds:
                      type: integer
                      format: int32
                      description: >-
                        How long each node has from when it is given the work, and how long an offline node is waited
                        for. If omitted or 0, it is 300.
                      minimum: 0
                    retryTimes:
                      type: integer
                      format: int32
                      description: How many more times a node tries an image that failed.
                      minimum: 0
                    imageSecrets:
                      type: string
                      description: Pull Secrets as namespace/name, with commas between them.
            status:
              type: object
              description: >-
                The job's progress, in two forms: phase and nodeStatus for v1alpha2 clients, and state and status for
                v1alpha1 clients.
              # The default until cloudcore writes the status, so that an object never looks done before then.
              default:
                observedGeneration: 0
                conditions:
                  - &unseen
                    type: Ready
                    status: Unknown
                    reason: Pending
                    message: cloudcore has not reported on this object yet
                    lastTransitionTime: "1970-01-01T00:00:00Z"
                  - {<<: *unseen, type: Reconciling, status: "True"}
                  - {<<: *unseen, type: Stalled, status: "False"}
              properties:
                observedGeneration:
                  type: integer
                  format: int64
                  description: The generation that the conditions were computed from.
                  default: 0
                specDigest:
                  type: string
                  description: >-
                    A hash of the spec that was run. The conditions say EditIgnored while the current spec differs
                    from it.
                conditions:
                  type: array
                  description: Ready, Reconciling and Stalled, of which one is True.
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, reason, lastTransitionTime]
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
                      observedGeneration:
                        type: integer
                        format: int64
                        description: The generation that the condition was computed from.
                      lastTransitionTime:
                        type: string
                        format: date-time
                        description: When the status last changed.
                phase:
                  type: string
                  description: Init, InProgress, Completed or Failure.
                reason:
                  type: string
                  description: Why the job failed or waits, and what was left out of a status that grew too large.
                done:
                  type: string
                  description: How many of the nodes have finished, successfully or not, such as 3/10.
                failed:
                  type: integer
                  description: How many nodes have failed.
                bytesMoved: &bytesMoved
                  type: integer
                  format: int64
                  description: The bytes of images that came over the link. Absent if all were pulled directly.
                bytesSaved: &bytesSaved
                  type: integer
                  format: int64
                  description: How many more bytes the registry's blobs would have been.
                nodeStatus:
                  type: array
                  description: Each node, in the shape of v1alpha2.
                  items:
                    type: object
                    properties:
                      nodeName: &nodeName
                        type: string
                        description: The node.
                      phase:
                        type: string
                        description: Pending, InProgress, Successful, Failure or Unknown.
                      reason: &nodeReason
                        type: string
                        description: Why the node failed or waits.
                      bytesMoved: *bytesMoved
                      bytesSaved: *bytesSaved
                      actionFlow:
                        type: array
                        description: The stages that the node has finished.
                        items:
                          type: object
                          properties:
                            action:
                              type: string
                              description: Check or Pull.
                            status:
                              type: string
                              description: True if the stage succeeded, else False.
                            reason:
                              type: string
                              description: Why it failed.
                            time:
                              type: string
                              description: When it ended, in RFC 3339.
                      imageStatus:
                        type: array
                        description: The images that the node has tried.
                        items:
                          type: object
                          properties:
                            image: &image
                              type: string
                              description: The image, as written in the spec.
                            status:
                              type: string
                              description: True if the node has the image, else False.
                            reason: &imageReason
                              type: string
                              description: Which back end has the image, or why it failed.
                            bytesMoved: *bytesMoved
                            bytesSaved: *bytesSaved
                state: &state
                  type: string
                  description: Init, Checking, Pulling, Successful or Failed.
                event: &event
                  type: string
                  description: What led to the state. Init, Check, Pull or TimeOut.
                action: &action
                  type: string
                  description: The result of that event. Success or Failure.
                time: &time
                  type: string
                  description: When the state was reached, in RFC 3339.
                status:
                  type: array
                  description: Each node, in the shape of v1alpha1.
                  items:
                    type: object
                    properties:
                      nodeStatus:
                        type: object
                        description: The node's state.
                        properties:
                          nodeName: *nodeName
                          state: *state
                          event: *event
                          action: *action
                          reason: *nodeReason
                          time: *time
                          bytesMoved: *bytesMoved
                          bytesSaved: *bytesSaved
                      imageStatus:
                        type: array
                        description: The images that the node has tried.
                        items:
                          type: object
                          properties:
                            image: *image
                            state:
                              type: string
                              description: Successful or Failed.
                            reason: *imageReason
                            bytesMoved: *bytesMoved
                            bytesSaved: *bytesSaved
    - name: v1alpha1
      served: true
      storage: false
      subresources:
        status: {}
      additionalPrinterColumns: *columns
      schema: *schema
