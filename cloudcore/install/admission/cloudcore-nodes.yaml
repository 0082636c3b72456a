# RBAC cannot limit the chart's account to some Nodes. This policy limits it to those of devices.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cloudcore-nodes.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [nodes, nodes/status]
        operations: [CREATE, UPDATE]
  matchConditions:
    - name: is-cloudcore
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:kubetether-cloudcore$')
  validations:
    - expression: >-
        object.metadata.?annotations[?'kubetether.io/key-fingerprint'].hasValue()
        && (oldObject == null || oldObject.metadata.?annotations[?'kubetether.io/key-fingerprint'].hasValue())
      reason: Forbidden
      message: cloudcore may write only edge Nodes
    # The label keeps the chart's own pods, and so their tokens, off the Node.
    - expression: >-
        object.metadata.?labels[?'node-role.kubernetes.io/edge'].hasValue()
        || (oldObject != null && !oldObject.metadata.?labels[?'node-role.kubernetes.io/edge'].hasValue())
      reason: Forbidden
      message: cloudcore may not leave a Node without the label node-role.kubernetes.io/edge
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cloudcore-nodes.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: cloudcore-nodes.kubetether.io
  validationActions: [Deny]
