apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: edgerollouts.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  group: kubetether.io
  scope: Namespaced
  names:
    kind: EdgeRollout
    listKind: EdgeRolloutList
    plural: edgerollouts
    singular: edgerollout
    categories: [kubetether]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Revision, type: integer, jsonPath: .status.revision}
        - {name: Stable, type: integer, jsonPath: .status.stableRevision}
        - {name: Wave, type: integer, jsonPath: .status.wave}
        - {name: Updated, type: integer, jsonPath: .status.updated}
        - {name: Healthy, type: integer, jsonPath: .status.healthy}
        - {name: Failed, type: integer, jsonPath: .status.failed}
        - {name: Offline, type: integer, jsonPath: .status.offline}
        - {name: Reason, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].reason'}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Message, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].message', priority: 1}
      schema:
        openAPIV3Schema:
          type: object
          description: >-
            Sends each change of some objects in its namespace to the edge nodes in waves, and takes a bad one back.
            A pin, a policy or a pod decides whether a node holds an object, and this decides which version.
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
              description: Which objects are staged, and how.
              required: [resources]
              properties:
                resources:
                  type: array
                  description: >-
                    An object is staged if any entry selects it. A change to any of them is a new revision of all.
                  minItems: 1
                  maxItems: 100
                  items:
                    type: object
                    description: Objects of one kind that pass every filter given. With no filter, all of them.
                    required: [apiVersion, kind]
                    properties:
                      apiVersion:
                        type: string
                        description: Such as v1 or apps/v1.
                        maxLength: 317
                        pattern: '^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[a-z0-9]([-a-z0-9]*[a-z0-9])?$'
                      kind:
                        type: string
                        description: Such as ConfigMap. A DaemonSet needs the update strategy OnDelete.
                        pattern: '^[A-Za-z][-A-Za-z0-9]{0,62}$'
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
                waves:
                  type: array
                  description: Each wave counts with those before it. A last wave of all the other nodes is implied.
                  maxItems: 20
                  items:
                    type: object
                    description: Some nodes, by their labels, their number or both.
                    x-kubernetes-validations:
                      - rule: has(self.selector) || has(self.limit)
                        message: a wave needs a selector, a limit or both
                    properties:
                      selector:
                        type: object
                        description: Only nodes with these labels.
                        x-kubernetes-map-type: atomic
                        # A client that does not validate drops labels that are not under matchLabels.
                        x-kubernetes-validations:
                          - rule: >-
                              (has(self.matchLabels) && size(self.matchLabels) > 0)
                              || (has(self.matchExpressions) && size(self.matchExpressions) > 0)
                            message: it needs matchLabels or matchExpressions, or the wave would take any node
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
                      limit:
                        x-kubernetes-int-or-string: true
                        description: >-
                          At most this many of the nodes that the selector matches, those of earlier waves included.
                          A percentage, such as 25%, is rounded up.
                        minimum: 1
                        pattern: '^([1-9][0-9]{0,5}|([1-9][0-9]?|100)%)$'
                soakSeconds:
                  type: integer
                  description: How long a node must stay healthy.
                  minimum: 0
                  maximum: 2592000
                  default: 60
                timeoutSeconds:
                  type: integer
                  description: >-
                    How long a node may take to become healthy, counted while it is online and without the soak.
                  minimum: 1
                  maximum: 2592000
                  default: 600
                failureTolerate:
                  # No type has both 0.1 and "0.1". The number 1 is refused, since it may be meant as one node.
                  x-kubernetes-preserve-unknown-fields: true
                  description: >-
                    The share of the nodes in the open waves that may fail, such as 0.1 or 10%. It is not a count.
                  minimum: 0
                  maximum: 1
                  exclusiveMaximum: true
                  pattern: '^(0?\.[0-9]{1,20}|0|1(\.0{1,20})?|([0-9]{1,2}(\.[0-9]{1,18})?|100)%)$'
                  default: "0"
                onFailure:
                  type: string
                  description: What happens past failureTolerate.
                  enum: [Rollback, Pause]
                  default: Rollback
                restartPods:
                  type: boolean
                  description: >-
                    Whether to replace the pods that read a changed object. Without it, a pod sees a change only in
                    a mounted file.
                  default: false
                window:
                  type: string
                  description: >-
                    The hours in which nodes may start, such as "01:00-05:00 Europe/Berlin". A rollback ignores it.
                  maxLength: 100
                  x-kubernetes-validations:
                    - rule: >-
                        self == '' || self.matches(r'^\s*(([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00)\s*-\s*(([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00)(\s+[A-Za-z0-9_+/-]{1,64})?\s*$')
                      message: it must be of the form "01:00-05:00 Europe/Berlin"
                    - rule: >-
                        !self.contains(':')
                        || self.find('[12]?[0-9]:[0-9]{2}') != self.find('-.*').find('[12]?[0-9]:[0-9]{2}')
                      message: its start and end must differ
                    # The API server's error names a zone that it does not know.
                    - rule: >-
                        !self.matches(r':[0-9]{2}\s+[A-Za-z][A-Za-z0-9_+/-]*\s*$')
                        || timestamp('2000-01-01T00:00:00Z').getHours(self.find('[A-Za-z][A-Za-z0-9_+/-]*')) >= 0
                      message: its time zone must be an IANA name, such as Europe/Berlin
                revisionHistoryLimit:
                  type: integer
                  description: How many revisions are kept.
                  minimum: 2
                  maximum: 50
                  default: 10
            status:
              type: object
              description: The progress of the latest revision.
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
                  description: The generation of the spec that this status describes.
                  format: int64
                phase:
                  type: string
                  description: Progressing, Paused, Complete or RolledBack.
                revision:
                  type: integer
                  description: The revision that the phase is about.
                stableRevision:
                  type: integer
                  description: The revision that a node has until its wave, and after a rollback.
                wave:
                  type: integer
                  description: The last wave that is open, from 1.
                nodes:
                  type: integer
                  description: How many edge nodes hold one of the objects, or run a pod of a DaemonSet among them.
                updated:
                  type: integer
                  description: How many of them are known to have the revision on disk.
                healthy:
                  type: integer
                  description: How many are healthy with it.
                failed:
                  type: integer
                  description: How many have failed with it.
                offline:
                  type: integer
                  description: How many are offline, and neither healthy nor failed.
                waves:
                  type: array
                  description: The nodes of each wave. A wave that is not open yet may still change.
                  items:
                    type: object
                    description: One wave.
                    properties:
                      nodes:
                        type: object
                        description: >-
                          The names, by state. Waiting, Pulling, Updating, Soaking, Healthy, Failed, Offline,
                          Reverting or Reverted.
                        additionalProperties:
                          type: array
                          items:
                            type: string
                nodeRevisions:
                  type: object
                  description: By revision, the nodes that are given another one than stableRevision.
                  additionalProperties:
                    type: array
                    items:
                      type: string
                causes:
                  type: object
                  description: By node, why it has failed or what it waits for. At most 100, the failures first.
                  additionalProperties:
                    type: string
                truncated:
                  type: boolean
                  description: Whether the lists of nodes leave some out, to keep the status within its size.
                objects:
                  type: array
                  description: >-
                    The objects as cloudcore last read them. `cloudcore wait` compares them with the cluster.
                  items:
                    type: object
                    description: An object that the rollout stages.
                    properties:
                      kind:
                        type: string
                        description: Its apiVersion and kind, such as v1/ConfigMap.
                      name:
                        type: string
                        description: Its name.
                      observed:
                        type: string
                        description: >-
                          A hash of its content, or for a Secret its resourceVersion. Absent if it is deleted.
                      revisions:
                        type: array
                        description: >-
                          Those of the revisions in use that have this content, or that lack a deleted object too.
                        items:
                          type: integer
                      absentIn:
                        type: array
                        description: Those of the revisions in use that lack the object.
                        items:
                          type: integer
                history:
                  type: array
                  description: The revisions that are kept, oldest first.
                  items:
                    type: object
                    description: One revision.
                    properties:
                      revision:
                        type: integer
                        description: Its number.
                      createdAt:
                        type: string
                        description: When cloudcore read it.
                        format: date-time
                      outcome:
                        type: string
                        description: Progressing, Complete, RolledBack or Superseded.
                      changes:
                        type: array
                        description: The first few objects in which it differed from the stable revision.
                        items:
                          type: string
                      message:
                        type: string
                        description: Why it was rolled back.
                      bytesMoved:
                        type: integer
                        format: int64
                        description: The bytes of its images that nodes pulled over the link before their update.
                      bytesSaved:
                        type: integer
                        format: int64
                        description: How many more bytes the registry's blobs would have been.
                request:
                  type: object
                  description: The answer to the annotation kubetether.io/request.
                  properties:
                    text:
                      type: string
                      description: The value of the annotation.
                    accepted:
                      type: boolean
                      description: Whether it was carried out.
                    message:
                      type: string
                      description: What was done, or why not.
                conditions:
                  type: array
                  description: >-
                    Of Ready, Reconciling and Stalled, one is True. Conflict is True while another rollout selects
                    one of the objects.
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
