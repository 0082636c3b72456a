# cloudcore issues a certificate for the key that a Node's annotation names, and sends that node what its labels
# select. Every kubelet may annotate its own Node, so without this policy any of them could enroll itself.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-annotations.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  matchConstraints:
    # A write to the status can change annotations too.
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [nodes, nodes/status]
        operations: [CREATE, UPDATE]
  variables:
    - name: changed
      expression: >-
        ['kubetether.io/key-fingerprint', 'kubetether.io/authority', 'kubetether.io/kubelet',
         'kubetether.io/dedicated', 'kubetether.io/no-kubelet', 'kubetether.io/defaults-applied'
        ].filter(key, oldObject == null
          ? object.metadata.?annotations[?key].hasValue()
          : object.metadata.?annotations[?key] != oldObject.metadata.?annotations[?key])
    # The group is not the Nodes' own, so that `verbs: ["*"]` on Nodes does not include this verb.
    - name: mayEnroll
      expression: >-
        authorizer.group('kubetether.io').resource('nodes').name(object.metadata.name).check('enroll').allowed()
    # cloudcore's account can have any name, so it is known by either of two rights. Every cloudcore has the first.
    - name: readsAuthority
      expression: >-
        authorizer.group('').resource('secrets').namespace('$(SYSTEM_NAMESPACE)').name('kubetether-ca')
        .check('get').allowed()
    # The second names no namespace, so an install with another --system-namespace locks no cloudcore out.
    - name: writesPolicyStatus
      expression: >-
        authorizer.group('kubetether.io').resource('clustersyncpolicies').subresource('status')
        .check('patch').allowed()
  validations:
    # Variables are evaluated on first use, so a write that changes none of the annotations asks no authorizer.
    - expression: >-
        size(variables.changed) == 0
        || (!('system:nodes' in request.userInfo.?groups.orValue([]))
          && (variables.writesPolicyStatus || variables.readsAuthority || variables.mayEnroll))
      reason: Forbidden
      messageExpression: >-
        'only cloudcore may set, change or remove the annotation ' + string(variables.changed[0])
        + ': anyone else needs the verb `enroll` on `nodes` in the API group kubetether.io, and must not be a node'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-annotations.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: node-annotations.kubetether.io
  validationActions: [Deny]
